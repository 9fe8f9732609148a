#include "cli/doctor/checks.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/run/preflight.h"
#include "config/env.h"
#include "node/overview.h"
#include "nvidia/cuda.h"
#include "nvidia/rm_ioctl.h"
#include "quota/paths.h"
#include "util/file.h"

static int result_pipe;

bool report_check(const char *check, enum check_status status, const char *format, ...)
{
    struct check_result result = {.status = status};
    str_copy(result.check, sizeof result.check, check);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(result.message, sizeof result.message, format, arguments);
    va_end(arguments);
    return write(result_pipe, &result, sizeof result) == sizeof result && status != CHECK_FAILED;
}

static bool is_quota_configured(void)
{
    const struct effective_config *config = &ctx->config;
    char path[LEDGER_PATH];
    return limits_have_any(&config->environment.limits) || *config->linked_ledger ||
           *config->environment.ledger || *config->hami.settings.ledger || config_file_ledger(config, path);
}

/* A misspelt variable may have been meant to set a limit. */
static void check_variable_names(void)
{
    for (char **entry = environ; *entry; entry++) {
        char name[64];
        str_format(name, sizeof name, "%.*s", (int)strcspn(*entry, "="), *entry);
        if (strncasecmp(name, SETTING_PREFIX, strlen(SETTING_PREFIX)) == 0 && !setting_named(name))
            report_check("settings", CHECK_WARNING, "%s is not a setting and has no effect; did you mean %s?",
                         name, setting_nearest(name)->name);
    }
}

static bool check_settings(void)
{
    const struct effective_config *config = &ctx->config;
    if (!config->file_is_valid || !config->environment_is_valid)
        return report_check("settings", CHECK_FAILED, "%s",
                            config->file_is_valid ? config->environment_error.text : config->file_error.text);
    if (!config->hami.is_valid)
        return report_check("settings", CHECK_FAILED, "%s", config->hami.error.text);
    if (!ctx->is_preloaded && config->environment.limits.options[OPTION_MODE] == MODE_WARN)
        return report_check("settings", CHECK_FAILED,
                            "the mode is warn, so a quota made here would refuse nothing");
    check_variable_names();
    return report_check("settings", CHECK_OK, "they are well formed, and put this process in %s quota",
                        is_quota_configured() ? "a" : "no");
}

static bool is_wsl(void)
{
    char release[256] = "";
    file_read("/proc/sys/kernel/osrelease", release, sizeof release);
    return access("/dev/dxg", F_OK) == 0 || strcasestr(release, "microsoft");
}

/* A CUDA program uses MPS if it finds the daemon's control file. */
static bool check_platform(void)
{
    char control[PATH_MAX];
    const char *pipes = environment_get("CUDA_MPS_PIPE_DIRECTORY");
    str_format(control, sizeof control, "%s/control", pipes && *pipes ? pipes : "/tmp/nvidia-mps");
    if (is_wsl())
        return report_check("platform", CHECK_FAILED,
                            "this is WSL, where CUDA goes through /dev/dxg and no memory can be counted");
    if (access(control, F_OK) == 0)
        return report_check(
            "platform", CHECK_WARNING,
            "CUDA programs here would use MPS (%s exists), under which a compute share is not exact",
            control);
    return report_check("platform", CHECK_OK, "this is not WSL, and MPS is not in use");
}

/* Only a machine that is set up to suspend gets a warning. */
static void check_suspend(const struct nvml_gpu_list *gpus, unsigned long release)
{
    const struct effective_config *config = &ctx->config;
    bool is_wanted = (config->environment.limits.idle_suspend & ~LIMIT_NONE) ||
                     config->file.limits.idle_suspend || config->file.user.idle_suspend;
    bool has_mig = false;
    for (size_t i = 0; i < gpus->count; i++)
        has_mig |= gpus->items[i].id.instance != 0;
    if (release < OLDEST_CHECKPOINT_DRIVER)
        report_check("suspend", is_wanted ? CHECK_WARNING : CHECK_OK,
                     "this driver cannot suspend jobs%s; that takes %d or later",
                     is_wanted ? ", so idle_suspend has no effect" : "", OLDEST_CHECKPOINT_DRIVER);
    else
        report_check("suspend", CHECK_OK, "this driver can suspend jobs%s",
                     has_mig ? ", except on MIG instances" : "");
}

static bool check_driver(void)
{
    static struct nvml_gpu_list gpus;
    struct error error;
    report_check("driver", CHECK_STARTED, "NVML");
    if (!nvml_list_gpus(&gpus, &error))
        return report_check("driver", CHECK_FAILED, "%s", error.text);
    if (gpus.count == 0)
        return report_check("driver", CHECK_FAILED, "the driver shows this process no GPU");
    check_users_in_config(&gpus);
    char version[96] = "";
    if (!nvml_driver_version(version, sizeof version))
        return report_check("driver", CHECK_FAILED, "NVML does not give the driver's version");
    unsigned long release = strtoul(version, NULL, 10);
    if (release < OLDEST_KNOWN_DRIVER)
        return report_check("driver", CHECK_FAILED,
                            "NVIDIA driver %s has request layouts that are unknown; %d or later is needed",
                            version, OLDEST_KNOWN_DRIVER);
    if (release > NEWEST_KNOWN_DRIVER)
        report_check("driver", CHECK_WARNING,
                     "NVIDIA driver %s is newer than this gpuquota knows (%d); the enforcement check "
                     "shows whether it works",
                     version, NEWEST_KNOWN_DRIVER);
    else
        report_check("driver", CHECK_OK, "NVIDIA driver %s, whose request layouts are known", version);
    check_suspend(&gpus, release);
    return true;
}

/* This process has not loaded CUDA, so only the preload library can define that function. */
static bool find_loaded_library(char path[PATH_MAX])
{
    Dl_info info;
    void *hook = dlsym(RTLD_DEFAULT, "cuMemAllocManaged");
    return hook && dladdr(hook, &info) && realpath(info.dli_fname, path);
}

static bool check_library(char path[PATH_MAX])
{
    struct error error;
    const char *preload = environment_get("LD_PRELOAD");
    report_check("library", CHECK_STARTED, "the library");
    if (ctx->is_preloaded)
        return find_loaded_library(path)
                   ? report_check("library", CHECK_OK, "%s is preloaded", path)
                   : report_check("library", CHECK_FAILED, "it is loaded, but its file is gone");
    if (is_quota_configured() ||
        (preload && (strstr(preload, "libgpuquota") || strstr(preload, LEDGER_SUFFIX LINK_SUFFIX))))
        return report_check(
            "library", CHECK_FAILED,
            "a quota is asked for, but the library is not loaded, so nothing is limited; name "
            "libgpuquota.so in LD_PRELOAD (now \"%.300s\") or in /etc/ld.so.preload",
            preload ? preload : "");
    if (!find_library(path, &error) || !library_loads(path, &error))
        return report_check("library", CHECK_FAILED, "%s", error.text);
    return report_check("library", CHECK_OK, "%s loads", path);
}

static void check_capacity(void)
{
    static struct overview overview;
    static const struct search_dirs no_extra_dirs;
    char message[OVERCOMMIT_TEXT_MAX];
    bool fits = true;
    report_check("capacity", CHECK_STARTED, "the list of quotas");
    overview_read(&overview, &no_extra_dirs);
    for (size_t i = 0; i < overview.gpu_count; i++)
        if (gpu_state_is_overcommitted(&overview.gpus[i], message))
            fits = !report_check("capacity", CHECK_WARNING, "%s; a job can fail within its limit", message);
    if (*overview.scan.warning.text)
        report_check("capacity", CHECK_WARNING, "%s", overview.scan.warning.text);
    else if (fits)
        report_check("capacity", CHECK_OK,
                     "the limits of the active quotas that this user can read fit their GPUs");
    overview_free(&overview);
}

void doctor_run_checks(int pipe, const struct scratch *scratch)
{
    char library[PATH_MAX];
    result_pipe = pipe;
    bool can_test = check_settings();
    check_system_config();
    can_test &= check_library(library);
    can_test &= check_platform();
    if (check_driver()) {
        if (can_test && !*scratch->path)
            report_check("ledger", CHECK_FAILED, "%s", scratch->error.text);
        else if (can_test)
            selftest_run(library, scratch->path);
        check_capacity();
    }
    report_check("doctor", CHECK_FINISHED, "the end of the checks");
}
