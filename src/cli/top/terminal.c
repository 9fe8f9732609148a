#include "cli/top/terminal.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#include "util/clock.h"
#include "util/str.h"

/* Switch to the alternate screen, hide the cursor and turn off wrapping; and undo that. */
#define ENTER "\033[?1049h\033[?25l\033[?7l"
#define LEAVE "\033[0m\033[?7h\033[?25h\033[?1049l"

static struct termios original;
static volatile sig_atomic_t is_active, has_keyboard, must_redraw;

static bool send_text(const char *text)
{
    return write(STDOUT_FILENO, text, strlen(text)) >= 0;
}

void terminal_restore(void)
{
    if (!is_active)
        return;
    is_active = false;
    send_text(LEAVE);
    if (has_keyboard)
        tcsetattr(STDIN_FILENO, TCSANOW, &original);
}

static void enter_raw_mode(void)
{
    tcdrain(STDOUT_FILENO); /* in the background this stops us, until the terminal is ours */
    if (!is_active)
        has_keyboard = tcgetattr(STDIN_FILENO, &original) == 0;
    is_active = true;
    struct termios direct = original;
    direct.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
    direct.c_cc[VMIN] = 1;
    direct.c_cc[VTIME] = 0;
    if (has_keyboard)
        tcsetattr(STDIN_FILENO, TCSANOW, &direct);
    send_text(ENTER);
}

/* The handlers restore the terminal themselves, so that this also works while a driver call blocks. */
static void restore_and_die(int number)
{
    terminal_restore();
    signal(number, SIG_DFL);
    raise(number);
    _exit(128 + number); /* PID 1 cannot signal itself */
}

static void redraw(int number)
{
    int saved_errno = errno;
    if (number != SIGWINCH)
        enter_raw_mode();
    must_redraw = true;
    errno = saved_errno;
}

static void handle(int number, void (*handler)(int))
{
    struct sigaction action = {.sa_handler = handler, .sa_flags = SA_NODEFER | SA_RESTART}, before;
    if (sigaction(number, NULL, &before) == 0 && before.sa_handler != SIG_IGN)
        sigaction(number, &action, NULL);
}

static void suspend(int number)
{
    terminal_restore();
    signal(number, SIG_DFL);
    raise(number);
    handle(number, suspend);
    if (!is_active) /* without job control, nothing stopped us */
        redraw(number);
}

void terminal_enter(void)
{
    static const int fatal[] = {SIGHUP,  SIGINT,  SIGQUIT, SIGTERM, SIGPIPE, SIGALRM, SIGUSR1, SIGUSR2,
                                SIGXCPU, SIGXFSZ, SIGABRT, SIGSEGV, SIGBUS,  SIGFPE,  SIGILL,  SIGSYS};
    atexit(terminal_restore);
    for (size_t i = 0; i < COUNT_OF(fatal); i++)
        handle(fatal[i], restore_and_die);
    handle(SIGTSTP, suspend);
    handle(SIGCONT, redraw);
    handle(SIGWINCH, redraw);
    enter_raw_mode();
}

struct terminal_size terminal_size(void)
{
    struct winsize size;
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || !size.ws_col || !size.ws_row)
        return (struct terminal_size){80, 24};
    return (struct terminal_size){size.ws_col, size.ws_row};
}

static int unread_byte = -1; /* a key that closely followed Escape */

void terminal_discard_input(void)
{
    unread_byte = -1;
    tcflush(STDIN_FILENO, TCIFLUSH);
}

static int next_byte(int milliseconds)
{
    unsigned char byte;
    struct pollfd input = {STDIN_FILENO, POLLIN, 0};
    return poll(&input, 1, milliseconds) > 0 && read(STDIN_FILENO, &byte, 1) == 1 ? byte : -1;
}

/* What follows Escape: [ or O, perhaps numbers, and a final character. */
static int read_sequence(void)
{
    static const struct {
        const char *text;
        enum key key;
    } keys[] = {{"A", KEY_UP},   {"B", KEY_DOWN},  {"5~", KEY_PAGE_UP}, {"6~", KEY_PAGE_DOWN},
                {"H", KEY_HOME}, {"1~", KEY_HOME}, {"F", KEY_END},      {"4~", KEY_END}};
    char text[16] = "";
    int byte = next_byte(50);
    if (byte != '[' && byte != 'O') {
        unread_byte = byte;
        return KEY_ESCAPE;
    }
    for (size_t length = 0; length < sizeof text - 1 && (byte = next_byte(50)) >= 0;) {
        text[length++] = (char)byte;
        if (byte >= '@')
            break;
    }
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (strcmp(text, keys[i].text) == 0)
            return keys[i].key;
    return KEY_UNKNOWN;
}

static int key_of(int byte)
{
    return byte < 0 ? KEY_REDRAW : byte == '\033' ? read_sequence() : byte;
}

int terminal_wait_for_key(int64_t deadline)
{
    int unread = unread_byte;
    unread_byte = -1;
    if (unread >= 0)
        return key_of(unread);
    sigset_t wake_signals, other;
    sigemptyset(&wake_signals);
    sigaddset(&wake_signals, SIGWINCH);
    sigaddset(&wake_signals, SIGCONT);
    sigprocmask(SIG_BLOCK, &wake_signals, &other);
    int64_t wait = deadline - clock_ns(CLOCK_MONOTONIC);
    if (wait < 0 || must_redraw)
        wait = 0;
    struct pollfd ends[] = {{has_keyboard ? STDIN_FILENO : -1, POLLIN, 0}, {STDOUT_FILENO, 0, 0}};
    int ready = ppoll(ends, COUNT_OF(ends), &(struct timespec){wait / SECOND, wait % SECOND}, &other);
    sigprocmask(SIG_SETMASK, &other, NULL);
    bool was_woken = must_redraw || ready < 0;
    must_redraw = false;
    if (ready <= 0)
        return was_woken ? KEY_REDRAW : KEY_TIMEOUT;
    if ((ends[0].revents | ends[1].revents) & (POLLHUP | POLLERR | POLLNVAL))
        return KEY_HANGUP;
    return key_of(next_byte(0));
}
