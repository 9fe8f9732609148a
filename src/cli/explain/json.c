#include "cli/explain/explain.h"

#include <math.h>

#include "cli/output/quota_json.h"
#include "util/clock.h"

static void json_holders(struct json *json, const struct holders *holders)
{
    json_begin(json, "holders", '[');
    for (const struct holder *holder = holders->items; holder < holders->items + holders->count; holder++) {
        json_begin(json, NULL, '{');
        json_gpu_id(json, &holder->gpu->id);
        json_index(json, "pid", holder_pid(holder) ? holder_pid(holder) : -1);
        json_text(json, "command", holder->process.command);
        json_index(json, "rank", holder->process.rank);
        json_index(json, "local_rank", holder->process.local_rank);
        json_count(json, "used_bytes", holder->process.used);
        json_kinds(json, holder->process.bytes);
        json_bool(json, "asked", holder->asked);
        json_bool(json, "stray", holder->home != NULL);
        json_end(json, '}');
    }
    json_end(json, ']');
    json_count(json, "holders_left_out", holders->left_out);
}

static void json_failure(struct json *json, const struct diagnosis *diagnosis)
{
    if (!diagnosis->failure) {
        json_text(json, "failure", NULL);
        return;
    }
    const struct failure_facts *facts = &diagnosis->failure->facts;
    json_begin(json, "failure", '{');
    json_number(json, "time", (double)facts->at / SECOND);
    json_text(json, "quota", quota_name(diagnosis->refusing_quota->path).text);
    json_gpu_id(json, &diagnosis->gpu->id);
    json_count(json, "asked_bytes", facts->asked ? facts->asked : facts->requested);
    json_count(json, "requested_bytes", facts->requested);
    json_count(json, "limit_bytes", facts->limit);
    json_count(json, "used_bytes", facts->used);
    json_count(json, "card_free_bytes", facts->card_free);
    const struct failure_details *details = diagnosis->details;
    json_count(json, "growth_bytes", details->growth_bytes ? details->growth_bytes : NO_LIMIT);
    json_number(json, "growth_seconds", details->growth_bytes ? (double)details->growth_ns / SECOND : NAN);
    json_begin(json, "idle_gpus", '[');
    for (uint32_t gpus = details->idle_gpus; gpus; gpus &= gpus - 1)
        json_count(json, NULL, __builtin_ctz(gpus));
    json_end(json, ']');
    json_end(json, '}');
}

static void json_excess(struct json *json, const struct quota_snapshot *quota)
{
    json_begin(json, "exceeded", '[');
    for (const struct gpu_snapshot *gpu = quota->gpus; gpu < quota->gpus + quota->gpu_count; gpu++) {
        if (!excess_on(quota, gpu))
            continue;
        json_begin(json, NULL, '{');
        json_gpu_id(json, &gpu->id);
        json_count(json, "by_bytes", excess_on(quota, gpu));
        json_end(json, '}');
    }
    json_end(json, ']');
}

static void json_neighbours(struct json *json, const struct diagnosis *diagnosis)
{
    json_begin(json, "neighbours", '[');
    for (size_t i = 0; i < diagnosis->neighbour_count; i++) {
        const struct failure_neighbour *neighbour = &diagnosis->neighbours[i];
        int32_t pid = visible_pid(&neighbour->process);
        char action[PARAGRAPH_MAX];
        neighbour_action(action, neighbour, diagnosis->ancestors);
        json_begin(json, NULL, '{');
        json_index(json, "pid", pid ? pid : -1);
        json_text_or_null(json, "user", neighbour_user(neighbour).text);
        json_index(json, "uid",
                   neighbour->process.uid == UNKNOWN_USER ? -1 : (int64_t)neighbour->process.uid);
        json_text_or_null(json, "quota", neighbour->quota);
        json_text_or_null(json, "command", neighbour->command);
        json_count(json, "used_bytes", neighbour->bytes);
        json_bool(json, "reservation", neighbour->flags & NEIGHBOUR_IS_RESERVATION);
        json_bool(json, "running", is_still_running(&neighbour->process));
        json_text_or_null(json, "action", action);
        json_end(json, '}');
    }
    json_end(json, ']');
    json_count(json, "neighbours_left_out", diagnosis->details->neighbours_left_out);
}

const char *outcome_name(enum outcome outcome)
{
    static const char *const outcomes[] = {[OUTCOME_HEALTHY] = "healthy",
                                           [OUTCOME_RECOVERED] = "recovered",
                                           [OUTCOME_OVER_LIMIT] = "over_limit",
                                           [OUTCOME_OUT_OF_MEMORY] = "out_of_memory"};
    return outcomes[outcome];
}

const char *reason_name(enum reason reason)
{
    static const char *const reasons[] = {
        [REASON_QUOTA_FULL] = "quota_full",
        [REASON_CARD_FULL] = "card_full",
        [REASON_CARD_TOO_SMALL] = "card_too_small",
        [REASON_DRIVER_LIMIT] = "driver_limit",
        [REASON_QUOTA_BELOW_CONTEXT] = "quota_below_context",
        [REASON_MANY_CONTEXTS] = "many_contexts",
        [REASON_STRAY_RANKS] = "stray_ranks",
        [REASON_RANKS_SHARE_GPU] = "ranks_share_gpu",
        [REASON_UNEVEN_RANKS] = "uneven_ranks",
        [REASON_STEADY_GROWTH] = "steady_growth",
        [REASON_FREE_FRACTION] = "free_fraction",
        [REASON_CANNOT_COUNT] = "cannot_count",
        [REASON_RECORD_LOST] = "record_lost",
        [REASON_GPU_CLOSED] = "gpu_closed",
        [REASON_GPU_NOT_ALLOWED] = "gpu_not_allowed",
        [REASON_TOTAL_FULL] = "total_full",
    };
    return reasons[reason];
}

void json_explanation(struct json *json, const struct diagnosis *diagnosis, const struct advice *advice)
{
    json_text(json, "outcome", outcome_name(diagnosis->outcome));
    json_text(json, "cause", reason_name(diagnosis->reason));
    json_text_or_null(json, "explanation", advice->cause);
    json_text_or_null(json, "fix", advice->fix);
    json_text_or_null(json, "note", advice->note);
    json_number(json, "largest_fraction",
                diagnosis->free_hundredths < 0 ? NAN : diagnosis->free_hundredths / 100.0);
    json_excess(json, diagnosis->quota);
    json_failure(json, diagnosis);
    json_holders(json, &diagnosis->holders);
    json_neighbours(json, diagnosis);
    json_begin(json, "quota", '{');
    json_quota(json, diagnosis->quota, true);
    json_end(json, '}');
}
