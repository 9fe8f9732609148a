"""The page of `run --profile`, in Chromium with the network off. Its figures come from the simulator."""

import os
import re
import shutil

import pytest
from harness import CONTEXT_BYTES, GIB, MIB, frameworks
from harness.machine import hold
from harness.needs import require
from harness.paths import CLI, IMPORT_MODULE
from harness.process import output, wait_until
from selenium import webdriver
from selenium.webdriver.chrome.service import Service
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select

FLAGS = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
         "--disable-component-update", "--disable-sync", "--window-size=1200,3000"]
MARKUP = "</script><img src=x onerror=alert(1)>$1"


@pytest.fixture(scope="module")
def browser():
    driver = shutil.which("chromedriver")
    require(driver, "needs Chromium and chromedriver")
    options = webdriver.ChromeOptions()
    for flag in FLAGS + ["--no-sandbox"] * (os.geteuid() == 0):  # it does not start as root otherwise
        options.add_argument(flag)
    with webdriver.Chrome(service=Service(driver), options=options) as chromium:
        chromium.set_network_conditions(offline=True, latency=0, throughput=0)
        yield chromium


class Page:
    def __init__(self, browser, path):
        self.browser = browser
        browser.get(path.as_uri())

    def all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        return [element.text for element in self.all(selector)]

    def actions(self):
        return webdriver.ActionChains(self.browser, duration=0)

    def rows(self, selector):
        cells = (row.find_elements(By.CSS_SELECTOR, "td, th") for row in self.all(selector + " tr"))
        return {first.text: [cell.text for cell in rest] for first, *rest in cells}

    def box(self, selector, index=0):
        return self.all(selector)[index].rect

    def move(self, actions, x):
        """To a position of the page's, across the first plot."""
        plot = self.all("svg")[0]
        return actions.move_to_element_with_offset(plot, x - plot.rect["x"] - plot.rect["width"] / 2, 0)

    def hover(self, x):
        self.move(self.actions(), x).perform()
        return self.texts("#tooltip")[0]

    def times(self):
        return [float(text.split()[0]) for text in self.texts("svg .time")]

    def scale(self, name):
        Select(self.all("#scale")[0]).select_by_value(name)


@pytest.fixture
def profile(machine, browser, tmp_path):
    """Starts a job. Its `page()` ends it and opens its profile, which must log no error."""
    def start(*memory, name="q", flags=(), **options):
        job = machine.job(*memory, name=name, flags=[f"--profile={tmp_path}/p.html", *flags], **options)
        job(IMPORT_MODULE + frameworks.install(tmp_path))

        def page():
            job.finish()
            return Page(browser, tmp_path / "p.html")
        job.page = page
        return job
    yield start
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


@pytest.fixture
def training(profile):
    """Three phases, with a spike of a few microseconds in the middle one."""
    job = profile("4G")
    job("""
        started = time.monotonic()
        gpuquota.mark("load"); cuda.start(); take("nccl", 64 * MIB); take("torch", 512 * MIB)
        pause = 0.1 + time.monotonic() - started  # so that the phases are alike on any machine
        time.sleep(pause); gpuquota.mark("train"); time.sleep(pause)
        cuda.free(take("torch", 2 * GIB))
        time.sleep(pause); gpuquota.mark("eval"); take("cublas", 32 * MIB); time.sleep(pause)""")
    return job.page()


def spike_of(page):
    """The position of the first plot's highest column."""
    outline = page.all(".band")[0].get_attribute("d")
    _, x = min((float(y), int(x)) for x, y in re.findall(r"H(\d+)V([\d.]+)", outline))
    return page.box(".grid")["x"] + x


def test_a_spike_is_drawn_to_scale_and_hovering_gives_its_values(training):
    peak = CONTEXT_BYTES + 2 * GIB + 576 * MIB
    floor = training.box(".grid")["y"]
    assert training.box(".band")["height"] / (floor - training.box(".limit")["y"]) == pytest.approx(
        peak / (4 * GIB), abs=0.01)
    assert "after “train”" in training.hover(spike_of(training) + 2)
    assert training.rows("#tooltip") == {
        "PyTorch": ["2.5 GiB"], "NCCL": ["64 MiB"], "CUDA driver": ["518 MiB"],
        f"Total ({peak:,} bytes)": ["3.07 GiB"], "limit": ["4 GiB"], "card": ["15.8 GiB"]}
    training.hover(spike_of(training) + 10)
    assert training.rows("#tooltip")["PyTorch"] == ["512 MiB"]
    training.actions().move_to_element(training.all("h1")[0]).perform()
    assert training.texts("#tooltip") == [""]


def test_zooming_changes_the_axis_and_the_legend(training):
    whole, spike, plot = training.times(), spike_of(training), training.all("svg")[0]

    def torch_peak():
        return training.rows(".legend")["PyTorch"][1]

    def drag(start, end):
        training.move(training.move(training.actions(), start).click_and_hold(), end).release().perform()

    drag(spike + 10, spike + 60)
    assert torch_peak() == "512 MiB" and training.times()[-1] - training.times()[0] < whole[1] - whole[0]
    training.actions().send_keys(Keys.LEFT * 2).perform()
    assert torch_peak() == "2.5 GiB"
    training.actions().double_click(plot).perform()
    assert training.times() == whole
    drag(spike + 20, spike - 20)
    assert torch_peak() == "2.5 GiB" and training.times() != whole
    training.all("#reset")[0].click()
    assert training.times() == whole
    training.all("#zoom-in")[0].click()
    assert training.times() != whole
    training.all("#zoom-out")[0].click()
    assert training.times() == whole
    training.actions().send_keys("+" * 30).perform()
    assert len(set(training.times())) == len(training.times()) > 1
    training.actions().send_keys("-" * 30).perform()
    assert training.times() == whole
    training.actions().key_down(Keys.CONTROL).scroll_from_origin(
        ScrollOrigin.from_element(plot), 0, -100).key_up(Keys.CONTROL).perform()
    wait_until(lambda: training.browser.execute_script("return view.start > wholeRun.start"))


def test_marks_are_drawn_and_lead_to_their_phases(training):
    assert training.texts(".label") == ["load", "train", "eval"]
    assert training.box(".mark", 1)["x"] < spike_of(training) < training.box(".mark", 2)["x"]
    assert {label: cells[1] for label, cells in training.rows("#phases").items()} == {
        "Mark": "Peak", "load": "1.07 GiB", "train": "3.07 GiB", "eval": "1.1 GiB"}
    training.all("#phases button")[2].click()
    assert training.texts(".label") == ["eval"] and training.rows(".legend")["PyTorch"][1] == "512 MiB"


def test_the_cards_size_is_stated_and_can_be_the_scale(training):
    assert training.texts(".gpu > p")[0].endswith("limit 4 GiB, card 15.8 GiB.")
    assert "↑ card 15.8 GiB" in training.texts("svg text") and not training.all(".card")
    training.scale("card")
    floor = training.box(".grid")["y"]
    assert (floor - training.box(".card")["y"]) / (floor - training.box(".limit")["y"]) == pytest.approx(
        15.75 / 4, rel=0.03)
    assert training.texts("#diagnosis") == ["No request for GPU memory failed"]


def test_each_thing_has_one_colour_in_all_plots(machine, profile):
    job = profile()
    job("cuda.start(0); take('nccl', 2 * MIB); take('torch', GIB); take('odd', 2 * MIB)")
    job("cuda.start(1); take('odd', GIB); take('torch', 2 * MIB); take('cublas', 2 * MIB)")
    others = [machine.job() for _ in range(11)]
    for number, other in enumerate(others):
        hold(other, 2 + 2 * number, gpu=0)
    hold(others[-1], 2, gpu=1)
    page = job.page()
    pairs = page.browser.execute_script("""
        return [...document.querySelectorAll(".legend")].flatMap(legend => {
            const bands = legend.parentNode.querySelectorAll(".band");
            return [...legend.querySelectorAll("td:first-child")].flatMap((cell, i) => [
                [cell.textContent, getComputedStyle(cell.querySelector("i")).backgroundColor],
                [cell.textContent, getComputedStyle(bands[i]).fill]]);
        })""")
    names, colours = map(set, zip(*pairs))
    assert len(page.all("svg")) == 4 and {"PyTorch", "<img src=x>?.so", "all others"} <= names
    assert len(set(map(tuple, pairs))) == len(names) == len(colours)


def test_the_diagnosis_is_that_of_explain_and_the_refusal_is_marked(machine, profile):
    job = profile("4G")
    job("cuda.start(); take('torch', 3 * GIB); cuda.code_of(cuda.alloc, 2 * GIB); time.sleep(0.05)")
    job.send("os._exit(1)")
    page, found = job.page(), machine.json("explain", "q")
    assert page.texts("#diagnosis h2") == ["Out of memory"]
    assert {"Cause: " + found["explanation"], "Fix: " + found["fix"]} <= set(page.texts("#diagnosis p"))
    assert "refused: 2 GiB" in page.hover(page.box(".failure")["x"] + 7)


def test_a_changed_limit_and_an_enclosing_one_are_drawn(machine, browser, tmp_path):
    inner = CLI, "run", "--name", "q", "--memory", "2G", f"--profile={tmp_path}/p.html", "--"
    job = machine.job("6G", name="outer", inside=inner)
    job("cuda.start(); cuda.alloc(GIB); time.sleep(0.3)")
    output(machine.cli("set", "q", "--memory", "3G"))
    job("time.sleep(0.3)")
    job.finish()
    page = Page(browser, tmp_path / "p.html")
    page.scale("card")
    floor = page.box(".grid")["y"]
    heights = [floor - line.rect["y"] for line in page.all(".limit")]
    assert [6 * height / heights[0] for height in heights] == pytest.approx([6, 2, 3], abs=0.1)


def test_names_commands_and_labels_stay_text(profile):
    job = profile(name=MARKUP, inside=("env", "A=" + MARKUP))
    job(f"gpuquota.mark({MARKUP!r}); cuda.start(); take('odd', 2 * MIB)")
    page = job.page()
    assert MARKUP in page.hover(page.box(".mark")["x"] + 20)
    assert page.texts("h1") == ["GPU memory of " + MARKUP] and MARKUP in page.texts("code")[0]
    assert page.texts("#phases button") == [MARKUP] and not page.all("img")


def test_many_marks_stay_legible(profile):
    job = profile()
    job("cuda.start()\nfor n in range(3000): gpuquota.mark(f'step {n}'); cuda.free(cuda.alloc(2 * MIB))")
    page = job.page()
    boxes = [label.rect for label in page.all(".label")]
    assert boxes and all(one["x"] + one["width"] <= other["x"] for one, other in zip(boxes, boxes[1:]))
    assert "20 highest of 3000" in page.texts("#phases p")[0] and len(page.all("#phases button")) == 20


def test_a_run_without_a_gpu_says_so(profile):
    job = profile()
    job("gpuquota.mark('idle')")
    page = job.page()
    assert "No GPU memory was used." in page.texts("p") and page.texts("#toolbar") == [""]
