// Sizes, times, colours and elements. The build joins the scripts of this folder, and page.js comes last.
"use strict";

const SECOND = 1e6; // times are microseconds since the command started
const OTHERS_COLOUR = "hsl(215 12% 38%)";
const DRIVER = "CUDA driver";

/**
 * The usual libraries look the same in every profile. Red is kept for limits and refusals.
 * @type {Map<string, number>}
 */
const LIBRARY_HUES = new Map([
    ["PyTorch", 214],
    ["NCCL", 280],
    ["cuBLAS", 36],
    ["cuDNN", 150],
    ["JAX", 188],
    ["TensorFlow", 62],
]);

/** @type {Map<string, string>} */
const colours = new Map([["library " + DRIVER, "hsl(215 13% 62%)"]]);
const huesGiven = {
    library: 0,
    process: 2
};

/**
 * Steps by the golden ratio, which keeps any number of hues apart.
 * @param {"library" | "process"} kind
 */
function nextHue(kind) {
    return Math.round(25 + ((huesGiven[kind]++ * 0.618034 + 0.25) % 1) * 305);
}

/**
 * One colour for each thing in all plots: strong for libraries, muted for what the driver takes on their
 * behalf, and pale for processes.
 * @param {"library" | "process"} kind
 * @param {string} name
 */
function colourOf(kind, name) {
    const key = `${kind} ${name}`;
    let colour = colours.get(key);
    if (!colour) {
        const library = name.replace(DRIVER + ", for ", ""), known = LIBRARY_HUES.get(library);
        const tone = kind === "process" ? "52% 68%" :
            library !== name            ? "22% 56%" :
            known                       ? "64% 50%" :
                                          "55% 36%";
        colour = `hsl(${(kind === "library" && known) || nextHue(kind)} ${tone})`;
        colours.set(key, colour);
    }
    return colour;
}

/** @param {number} bytes */
function sizeText(bytes) {
    const units = ["B", "KiB", "MiB", "GiB", "TiB"];
    let unit = 0;
    for (; bytes >= 1024 && unit < units.length - 1; unit++) bytes /= 1024;
    return `${Number(bytes.toFixed(bytes < 10 ? 2 : bytes < 100 ? 1 : 0))} ${units[unit]}`;
}

/**
 * With as many decimals as tell two instants `step` apart.
 * @param {number} at
 * @param {number} step
 */
function timeText(at, step) {
    const digits = Math.min(Math.max(Math.ceil(-Math.log10(step / SECOND) - 1e-9), 0), 6);
    const text = (at / SECOND).toFixed(digits), whole = Math.floor(Number(text));
    if (whole < 600) return text + " s";
    const parts = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60, whole % 60];
    return parts.map((part, i) => String(part).padStart(i ? 2 : 1, "0")).join(":") + text.replace(/^\d+/, "");
}

/**
 * The shortest round interval that is at least this long.
 * @param {number} least
 */
function roundInterval(least) {
    if (least > 10 * SECOND) {
        const seconds =
            [30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200].find(s => s * SECOND >= least);
        return (seconds || Math.ceil(least / SECOND / 86400) * 86400) * SECOND;
    }
    const power = 10 ** Math.floor(Math.log10(Math.max(least, 1)));
    return power * ([1, 2, 5].find(factor => factor * power >= least) || 10);
}

/**
 * Strings become text nodes, so a command or a label is never read as markup.
 * @param {string} tag
 * @param {...(Node | string)} children
 */
function html(tag, ...children) {
    const element = document.createElement(tag);
    element.append(...children);
    return element;
}

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 */
function svg(tag, attributes, text = "") {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
    element.textContent = text;
    return element;
}

/**
 * @param {"td" | "th"} tag
 * @param {...(Node | string)} cells
 */
function row(tag, ...cells) {
    return html("tr", ...cells.map(cell => html(tag, cell)));
}

/** @param {Band} band */
function bandLabel(band) {
    const swatch = html("i");
    swatch.style.background = band.colour;
    return html("span", swatch, band.name);
}

/** @param {string} id */
function byId(id) {
    return /** @type {HTMLElement} */ (document.getElementById(id));
}
