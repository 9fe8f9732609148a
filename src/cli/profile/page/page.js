// Puts the page together, and handles the pointer and the keys. All plots show the same span of time.

const SPAN_MIN = 20, DRAG_PIXELS = 5, PHASES_MAX = 20;

/** @type {Profile} */
const profile = JSON.parse(byId("data").textContent || "");
const scaleMenu = /** @type {HTMLSelectElement} */ (byId("scale")), tooltip = byId("tooltip");
/** @type {Plot[]} */
const plots = [];

// The axis starts just before the first event, since a job can spend most of its time on imports.
const firstEvent = Math.min(
    profile.length, profile.marks[0]?.[0] ?? Infinity,
    ...profile.gpus.flatMap(gpu => [gpu.steps[0]?.[0] ?? Infinity, ...gpu.failures.map(f => f.at)]));
const wholeRun = {
    start: Math.max(firstEvent - (profile.length - firstEvent) / 32 - SPAN_MIN, 0),
    end: profile.length
};
let view = wholeRun;

/** @param {Span} span */
function show({start, end}) {
    const length = Math.min(Math.max(end - start, SPAN_MIN), wholeRun.end - wholeRun.start);
    start = Math.min(Math.max((start + end - length) / 2, wholeRun.start), wholeRun.end - length);
    view = {start, end: start + length};
    tooltip.hidden = true;
    for (const plot of plots) plot.draw(view, scaleMenu.value);
}

/**
 * @param {number} factor
 * @param {number} centre the instant that stays in place
 */
function zoom(factor, centre = (view.start + view.end) / 2) {
    show({start: centre - (centre - view.start) / factor, end: centre + (view.end - centre) / factor});
}

/** @param {number} fraction of the view */
function pan(fraction) {
    const shift = (view.end - view.start) * fraction;
    show({start: view.start + shift, end: view.end + shift});
}

/** @type {Record<string, (() => void) | undefined>} */
const KEYS = {
    "+": () => zoom(2),
    "=": () => zoom(2),
    "-": () => zoom(1 / 2),
    Escape: () => show(wholeRun),
    ArrowLeft: () => pan(-1 / 4),
    ArrowRight: () => pan(1 / 4),
};

/**
 * @param {Plot} plot
 * @param {PointerEvent} event
 */
function showTooltip(plot, event) {
    tooltip.replaceChildren(...plot.inspect(plot.xOfPointer(event)));
    tooltip.hidden = false;
    const {offsetWidth: width, offsetHeight: height} = tooltip, room = document.documentElement;
    const left =
        event.clientX + 16 + width > room.clientWidth ? event.clientX - 16 - width : event.clientX + 16;
    tooltip.style.left = Math.max(left, 0) + "px";
    tooltip.style.top = Math.max(Math.min(event.clientY + 16, room.clientHeight - height), 0) + "px";
}

/** @param {Plot} plot */
function listen(plot) {
    const frame = plot.frame;
    /** @type {number | null} */
    let dragStart = null;
    frame.addEventListener("pointerdown", event => {
        dragStart = event.button === 0 ? plot.xOfPointer(event) : null;
        frame.setPointerCapture(event.pointerId);
    });
    frame.addEventListener("pointermove", event => {
        if (dragStart === null) return showTooltip(plot, event);
        tooltip.hidden = true;
        plot.select(dragStart, plot.xOfPointer(event));
    });
    frame.addEventListener("pointerup", event => {
        const x = plot.xOfPointer(event), from = dragStart ?? x;
        dragStart = null;
        if (Math.abs(x - from) >= DRAG_PIXELS)
            show({start: plot.timeAt(Math.min(from, x)), end: plot.timeAt(Math.max(from, x))});
        else
            showTooltip(plot, event);
    });
    frame.addEventListener("pointerleave", () => {
        dragStart = null;
        tooltip.hidden = true;
        plot.overlay.replaceChildren();
    });
    frame.addEventListener("dblclick", () => show(wholeRun));
    // A pinch on a touchpad arrives in this form too. The plain wheel is left to scroll the page.
    frame.addEventListener("wheel", event => {
        if (!event.ctrlKey && !event.metaKey) return;
        event.preventDefault();
        zoom(2 ** -Math.max(Math.min(event.deltaY / 50, 1), -1), plot.timeAt(plot.xOfPointer(event)));
    }, {passive: false});
}

/** @param {Phase} phase */
function phaseRow({label, count, peak, gpu, span}) {
    const button = html("button", label), length = span.end - span.start;
    button.addEventListener("click", () => {
        show({start: span.start - length / 32, end: span.end + length / 32});
        plots[0]?.element.scrollIntoView({block: "center"});
    });
    return row(
        "td", button, String(count), sizeText(peak) + (profile.gpus.length > 1 && gpu ? " on " + gpu : ""),
        timeText(span.start, SECOND / 1000), timeText(span.end, SECOND / 1000));
}

function listPhases() {
    const phases = findPhases(profile);
    const listed = new Set([...phases].sort((a, b) => b.peak - a.peak).slice(0, PHASES_MAX));
    const cut =
        listed.size < phases.length ? ` These are the ${listed.size} highest of ${phases.length}.` : "";
    byId("phases").append(
        html("h2", "Marks"),
        html(
            "p", `The highest use from each mark to the same process's next. Click one to zoom to it.${cut}`),
        html(
            "table", row("th", "Mark", "Times", "Peak", "From", "To"),
            ...phases.filter(phase => listed.has(phase)).map(phaseRow)));
}

document.querySelectorAll(".gpu").forEach((section, index) => {
    const gpu = profile.gpus[index];
    const libraries = new Stack(gpu, "library", profile.library);
    const processes = new Stack(gpu, "process", profile.process);
    // A single process gets no plot of its own.
    const only = processes.bands.length === 1 ? `, in ${processes.bands[0].name}` : "";
    const shown = [new Plot(profile, libraries, "By library" + only)];
    if (processes.bands.length > 1) shown.push(new Plot(profile, processes, "By process"));
    for (const plot of shown) {
        plots.push(plot);
        section.append(plot.element);
        listen(plot);
    }
});
if (profile.marks.length) listPhases();

byId("toolbar").hidden = !plots.length;
byId("zoom-in").addEventListener("click", () => zoom(2));
byId("zoom-out").addEventListener("click", () => zoom(1 / 2));
byId("reset").addEventListener("click", () => show(wholeRun));
scaleMenu.addEventListener("change", () => show(view));
addEventListener("resize", () => show(view));
addEventListener("keydown", event => {
    const action = KEYS[event.key];
    if (action && event.target !== scaleMenu && !event.ctrlKey && !event.metaKey && !event.altKey) {
        event.preventDefault();
        action();
    }
});

// A limit far above the use would flatten every plot.
show(wholeRun);
if (plots.every(plot => plot.columns.every(column => column.total < plot.top / 5))) {
    scaleMenu.value = "use";
    show(wholeRun);
}
