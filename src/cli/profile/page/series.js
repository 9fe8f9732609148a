// What the plots and tables show, computed from the data that html.c writes.

/**
 * @typedef {[at: number, bytes: number, library: number, process: number]} Step
 * @typedef {[at: number, label: string, pid: number, rank: number]} Mark
 * @typedef {{at: number, requested: number, what: string}} Failure
 * @typedef {{name: string, size: number, outerLimit: number | null, limits: [number, number | null][],
 *            failures: Failure[], steps: Step[]}} Gpu
 * @typedef {{length: number, library: string[], process: string[], marks: Mark[], gpus: Gpu[]}} Profile
 * @typedef {{start: number, end: number}} Span
 * @typedef {{name: string, colour: string}} Band
 * @typedef {{at: number, total: number, held: number[]}} Moment
 * @typedef {{label: string, count: number, peak: number, gpu: string, span: Span}} Phase
 */

const BANDS_MAX = 10; // with more series than this, the last band holds the smallest ones together

/** One GPU's memory, by library or by process. */
class Stack {
    /**
     * @param {Gpu} gpu
     * @param {"library" | "process"} kind
     * @param {string[]} names
     */
    constructor(gpu, kind, names) {
        this.gpu = gpu;
        this.kind = kind;
        /** @type {2 | 3} */
        this.field = kind === "library" ? 2 : 3;
        const held = names.map(() => 0), peaks = names.map(() => 0);
        for (const step of gpu.steps) {
            const series = step[this.field];
            peaks[series] = Math.max(peaks[series], held[series] += step[1]);
        }
        const present = [...names.keys()].filter(series => peaks[series]).sort((a, b) => peaks[b] - peaks[a]);
        const named =
            present.slice(0, present.length > BANDS_MAX ? BANDS_MAX - 1 : BANDS_MAX).sort((a, b) => a - b);
        /** @type {Band[]} from the bottom, in order of appearance */
        this.bands = named.map(series => ({name: names[series], colour: colourOf(kind, names[series])}));
        if (named.length < present.length) this.bands.push({name: "all others", colour: OTHERS_COLOUR});
        this.bandOf = names.map(() => this.bands.length - 1);
        named.forEach((series, band) => this.bandOf[series] = band);
    }

    /**
     * Divides a span into columns, each at its fullest moment, so that no spike is lost.
     * @param {Span} span
     * @param {number} count
     */
    sample(span, count) {
        const steps = this.gpu.steps, held = this.bands.map(() => 0), width = (span.end - span.start) / count;
        let next = 0, total = 0;
        const advance = () => {
            const step = steps[next++], band = this.bandOf[step[this.field]];
            held[band] += step[1];
            total += step[1];
            return band;
        };
        while (next < steps.length && steps[next][0] < span.start) advance();
        /** @type {Moment[]} */
        const columns = [];
        const ownPeaks = [...held];
        for (let column = 0; column < count; column++) {
            let fullest = {at: span.start + column * width, total, held: [...held]};
            const until = column === count - 1 ? span.end + 0.5 : fullest.at + width;
            while (next < steps.length && steps[next][0] < until) {
                const at = steps[next][0], band = advance();
                ownPeaks[band] = Math.max(ownPeaks[band], held[band]);
                if (total > fullest.total) fullest = {at, total, held: [...held]};
            }
            columns.push(fullest);
        }
        return {columns, ownPeaks, peak: columns.reduce((a, b) => b.total > a.total ? b : a)};
    }
}

/**
 * How many of the items, which are in order of time, lie at or before an instant.
 * @param {[number, ...unknown[]][]} items
 * @param {number} at
 */
function countUntil(items, at) {
    let low = 0, high = items.length;
    while (low < high) {
        const middle = (low + high) >> 1;
        if (items[middle][0] <= at)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/**
 * A phase lasts from a mark to the same process's next. Those of one label are merged, and keep the span of
 * the one with the highest peak.
 * @param {Profile} profile
 */
function findPhases({marks, gpus, length}) {
    const totals = gpus.map(({steps}) => {
        let total = 0;
        return [0, ...steps.map(step => total += step[1])];
    });
    /** @type {Map<number, Span>} */
    const open = new Map();
    const spans = marks.map(([start, , pid]) => {
        const span = {start, end: length}, previous = open.get(pid);
        if (previous) previous.end = start;
        open.set(pid, span);
        return span;
    });
    /** @type {Map<string, Phase>} */
    const phases = new Map();
    spans.forEach((span, index) => {
        const label = marks[index][1], phase = phases.get(label) || {label, count: 0, peak: 0, gpu: "", span};
        phases.set(label, phase);
        phase.count++;
        gpus.forEach(({name, steps}, gpu) => {
            for (let i = countUntil(steps, span.start), last = countUntil(steps, span.end); i <= last; i++)
                if (totals[gpu][i] > phase.peak)
                    Object.assign(phase, {peak: totals[gpu][i], gpu: name, span});
        });
    });
    return [...phases.values()];
}
