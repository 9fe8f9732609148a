// One stacked plot, with its legend and its tooltip. A unit of the drawing is a pixel.

const MARGIN = {
    left: 72,
    right: 28,
    top: 22,
    bottom: 24
},
      HEIGHT = 260;
const SNAP_PIXELS = 3; // a spike is one pixel wide, and the pointer need not hit it exactly
const CHARACTER_PIXELS = 7;

class Plot {
    /**
     * @param {Profile} profile
     * @param {Stack} stack
     * @param {string} title
     */
    constructor(profile, stack, title) {
        this.profile = profile;
        this.stack = stack;
        this.gpu = stack.gpu;
        this.span = {start: 0, end: 1};
        this.width = this.top = 1;
        /** @type {Moment[]} */
        this.columns = [];
        this.frame = svg("svg", {
            height: MARGIN.top + HEIGHT + MARGIN.bottom,
            tabindex: 0,
            role: "img",
            "aria-label": `Memory of ${this.gpu.name} over time, by ${stack.kind}`
        });
        this.drawing = svg("g", {});
        this.overlay = svg("g", {});
        this.frame.appendChild(svg("g", {transform: `translate(${MARGIN.left} ${MARGIN.top})`}))
            .append(this.drawing, this.overlay);
        this.legend = html("table");
        this.legend.className = "legend";
        this.element = html("div", html("h3", title), this.frame, this.legend);
    }

    /** @param {number} at */
    xOf(at) {
        return (at - this.span.start) / (this.span.end - this.span.start) * this.width;
    }

    /** @param {number} bytes */
    yOf(bytes) {
        return Number((HEIGHT - bytes / this.top * HEIGHT).toFixed(1));
    }

    /** @param {MouseEvent} event */
    xOfPointer(event) {
        const x = event.clientX - this.frame.getBoundingClientRect().left - MARGIN.left;
        return Math.min(Math.max(x, 0), this.width);
    }

    /** @param {number} x */
    timeAt(x) {
        return this.span.start + x / this.width * (this.span.end - this.span.start);
    }

    /**
     * @param {string} tag
     * @param {Record<string, string | number>} attributes
     */
    add(tag, attributes, text = "") {
        this.drawing.append(svg(tag, attributes, text));
    }

    /**
     * @param {Span} span
     * @param {string} scale what the size axis is to reach: "limit", "card" or "use"
     */
    draw(span, scale) {
        this.span = span;
        this.width = Math.max(Math.floor(this.frame.clientWidth) - MARGIN.left - MARGIN.right, 50);
        const {columns, ownPeaks, peak} = this.stack.sample(span, this.width), levels = this.levels();
        const tightest =
            Math.min(...levels.filter(level => level.until >= span.end).map(level => level.bytes));
        const wanted = scale === "card" ? this.gpu.size : scale === "limit" ? tightest : 0;
        this.columns = columns;
        this.top = Math.max(peak.total, wanted, 2 ** 20) * 17 / 16;
        this.drawing.replaceChildren();
        this.overlay.replaceChildren();
        this.drawAxes();
        this.drawBands();
        this.drawMarks();
        this.drawLevels(levels);
        this.drawFailures();
        this.legend.replaceChildren(
            row("th", "In view", `At the peak (${sizeText(peak.total)})`, "Its own peak"),
            ...this.stack.bands
                .map((band, i) => row("td", bandLabel(band), sizeText(peak.held[i]), sizeText(ownPeaks[i])))
                .reverse());
    }

    /** The limits that hold within the span, and the card's size. */
    levels() {
        const {limits, outerLimit, size} = this.gpu, {start, end} = this.span;
        const levels = [{name: "card", bytes: size, from: start, until: end}];
        if (outerLimit !== null)
            levels.push({name: "enclosing limit", bytes: outerLimit, from: start, until: end});
        limits.forEach(([at, bytes], i) => {
            const from = i ? Math.max(at, start) : start, until = Math.min(limits[i + 1]?.[0] ?? end, end);
            if (bytes !== null && from < until) levels.push({name: "limit", bytes, from, until});
        });
        return levels;
    }

    drawAxes() {
        const unit = 2 ** Math.ceil(Math.log2(this.top / 8)), {start, end} = this.span;
        for (let bytes = 0; bytes <= this.top; bytes += unit) {
            this.add("path", {class: "grid", d: `M0 ${this.yOf(bytes)}H${this.width}`});
            this.add("text", {x: -8, y: this.yOf(bytes) + 4, "text-anchor": "end"}, sizeText(bytes));
        }
        const interval = roundInterval((end - start) / this.width * 100);
        for (let at = Math.ceil(start / interval) * interval; at <= end; at += interval)
            this.add(
                "text", {class: "time", x: this.xOf(at), y: HEIGHT + 18, "text-anchor": "middle"},
                timeText(at, interval));
    }

    /** Each band is filled down to the axis, and the lower ones are drawn over it. */
    drawBands() {
        const stacked = this.columns.map(column => column.total);
        const outline = () => `M0 ${HEIGHT}` +
            stacked.map((bytes, x) => bytes === stacked[x - 1] ? "" : `H${x}V${this.yOf(bytes)}`).join("") +
            `H${this.width}V${HEIGHT}Z`;
        this.add("path", {class: "total", d: outline()}); // or a pale spike would hardly show
        for (const [index, band] of [...this.stack.bands.entries()].reverse()) {
            this.add(
                "path", {class: "band", fill: band.colour, "shape-rendering": "crispEdges", d: outline()});
            this.columns.forEach((column, x) => stacked[x] -= column.held[index]);
        }
    }

    /** @param {ReturnType<Plot["levels"]>} levels */
    drawLevels(levels) {
        const above = [];
        for (const {name, bytes, from, until} of levels) {
            const y = this.yOf(bytes), text = `${name} ${sizeText(bytes)}`, x = this.xOf(from);
            if (y < 0) {
                above.push(text);
                continue;
            }
            this.add("path", {class: name === "card" ? "card" : "limit", d: `M${x} ${y}H${this.xOf(until)}`});
            if (name !== "limit")
                this.add(
                    "text", {x: this.width / (name === "card" ? 1 : 2), y: y - 5, "text-anchor": "end"},
                    text);
            else if (this.xOf(until) - x > text.length * CHARACTER_PIXELS)
                this.add("text", {x: x + 4, y: y - 5}, text);
        }
        if (above.length)
            this.add(
                "text", {x: this.width, y: 10, "text-anchor": "end"}, "↑ " + above.slice(0, 3).join(", "));
    }

    drawFailures() {
        for (const x of this.gpu.failures.map(({at}) => this.xOf(at))
                 .filter(x => x >= 0 && x <= this.width)) {
            const y = this.yOf(this.columns[Math.min(Math.floor(x), this.width - 1)].total);
            this.add("path", {class: "failure", d: `M${x} ${y}l-7 -13h14Z`});
        }
    }

    /** Where marks crowd, only those with room for a label get a line. Zooming in shows the others. */
    drawMarks() {
        const marks = this.profile.marks, end = countUntil(marks, this.span.end);
        let labelsEnd = -Infinity, lastX = -Infinity;
        for (let i = countUntil(marks, this.span.start - 0.5); i < end; i++) {
            const [at, label] = marks[i], x = Math.round(this.xOf(at)) + 0.5, hasRoom = x > labelsEnd;
            if (hasRoom || x - lastX >= 4) {
                this.add("path", {class: "mark", d: hasRoom ? `M${x} -18V${HEIGHT}` : `M${x} -4V4`});
                lastX = x;
            }
            if (!hasRoom) continue;
            const letters = [...label],
                  text = letters.length > 24 ? letters.slice(0, 23).join("") + "…" : label;
            const pixels = text.length * CHARACTER_PIXELS;
            const left = Math.max(Math.min(x + 4, this.width + MARGIN.right - pixels), labelsEnd);
            this.add("text", {class: "label", x: left, y: -8}, text);
            labelsEnd = left + pixels + 4;
        }
    }

    /**
     * Draws the cursor, and returns what the tooltip is to say.
     * @param {number} pointer
     */
    inspect(pointer) {
        const nearest = Math.min(Math.floor(pointer), this.width - 1);
        let x = nearest;
        for (let distance = 1; distance <= SNAP_PIXELS; distance++)
            for (const other of [nearest - distance, nearest + distance])
                if (this.columns[other]?.total > this.columns[x].total) x = other;
        this.overlay.replaceChildren(svg("path", {class: "cursor", d: `M${x + 0.5} 0V${HEIGHT}`}));

        const {at, total, held} = this.columns[x], {marks} = this.profile;
        const mark = marks[countUntil(marks, at) - 1], pixelTime = this.timeAt(1) - this.timeAt(0);
        const rows = this.stack.bands.flatMap(
            (band, i) => held[i] ? row("td", bandLabel(band), sizeText(held[i])) : []);
        const levels = this.levels().filter(({from, until}) => from <= at && at <= until).reverse();
        const failures = this.gpu.failures.filter(failure => Math.abs(this.xOf(failure.at) - pointer) < 8);
        return [
            html(
                "p", html("b", timeText(at, pixelTime)),
                mark ? `, after “${mark[1]}” (${mark[3] < 0 ? "PID " + mark[2] : "rank " + mark[3]})` : ""),
            html(
                "table", ...rows.reverse(),
                row("th", `Total (${total.toLocaleString("en")} bytes)`, sizeText(total)),
                ...levels.map(level => row("td", level.name, sizeText(level.bytes)))),
            ...[...new Set(failures.map(({what, requested}) => `${what}: ${sizeText(requested)}`))].map(
                text => html("p", html("b", text))),
        ];
    }

    /**
     * @param {number} from
     * @param {number} to
     */
    select(from, to) {
        this.overlay.replaceChildren(svg(
            "rect", {class: "selection", x: Math.min(from, to), width: Math.abs(to - from), height: HEIGHT}));
    }
}
