import json
import re
import shutil
import subprocess
import sys
from base64 import b64encode
from hashlib import sha256
from html.parser import HTMLParser
from pathlib import Path
from xml.etree.ElementTree import TreeBuilder

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from megarl.commands.report import write_report
from megarl.errors import UserError
from megarl.runtime.run_folder import RunFolder
from megarl.sandbox.verdict import Status
from megarl.tracking.report.charts import line_chart
from megarl.tracking.report.figures import VERDICT_COLOURS
from megarl.tracking.report.log import Log
from megarl.tracking.report.scales import duration, number

STORED = Path(__file__).parent / "stored" / "version-1" / "run"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self._builder = TreeBuilder()
        self.feed(path.read_text("ascii"))
        self.root = self._builder.close()
        self.text = text_of(self.root.find("body"))

    def handle_starttag(self, tag, attributes):
        self._builder.start(tag, dict(attributes))
        if tag == "meta":
            self._builder.end(tag)

    def handle_endtag(self, tag):
        assert self._builder.end(tag).tag == tag

    def handle_data(self, data):
        self._builder.data(data)

    def readings(self, title):
        (figure,) = (each for each in self.root.iter("figure") if each.findtext(".//h3") == title)
        return {name: values for _, name, *values in json.loads(figure.find("div").get("data-hover"))}

    def texts(self, path):
        return [text_of(element) for element in self.root.findall(path)]


def text_of(element):
    return " ".join(" ".join(element.itertext()).split())


@pytest.fixture
def run(tmp_path):
    shutil.copy(STORED / "config.yaml", tmp_path)
    return tmp_path


def write(path, records, tail=""):
    path.write_text("".join(json.dumps(record) + "\n" for record in records) + tail)


def group(step, rewards=(0, 1), text="def f(): pass", name="code"):
    rollout = {"text": text, "finish_reason": "stop", "tokens": 3, "scores": {name: 0, "other": 1}}
    rollout |= {"statuses": {name: "wrong_answer"}, "feedback": {name: f"test 1: {text}"}}
    rollouts = [rollout | {"reward": reward} for reward in rewards]
    return {"step": step, "task": 0, "origin": text, "prompt": text, "rollouts": rollouts}


def test_the_command_reports_a_stored_run_without_torch(tmp_path):
    output = tmp_path / "new" / "page.html"
    command = [sys.executable, "-X", "importtime", "-m", "megarl", "report", STORED, "--output", output]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == f"{output}\n"
    assert "jinja2" in result.stderr
    assert not re.search(r"\| +torch$", result.stderr, re.MULTILINE)
    page = Page(output)
    assert page.readings("Gradient norm")["step 2"] == ["1.46"]
    assert page.readings("loss/value")["step 2"] == ["1.31"]
    assert "no sample groups" in page.text


def test_a_run_that_is_going(run):
    RunFolder(run).lock()
    (run / "samples.jsonl").touch()
    assert "No step has finished" in Page(write_report(run)).text
    write(run / "samples.jsonl", [], tail='{"step": 1, "ro')
    write(run / "eval.jsonl", [{"step": 0, "pass@1": 0.25, "pass@1/low": 0.1, "pass@1/high": None}])
    assert Page(write_report(run)).readings("Held-out pass rate") == {"step 0": ["25% (10% to 25%)"]}
    steps = [{"step": 1, "grad_norm": None, "loss": None}, {"step": 2, "grad_norm": 3}]
    steps.append({"step": 3, "timestamp": 1.8e9})
    write(run / "metrics.jsonl", steps, tail='{"step": 4, "gr')
    write(run / "samples.jsonl", [group(1, [None, -1])], tail='{"step": 2, "ro')
    page = Page(write_report(run))
    assert page.readings("Gradient norm") == {"step 1": ["none"], "step 2": ["3"], "step 3": ["none"]}
    assert "Not finished step 3 of" in page.text
    assert "1 not finite" in page.text and "timestamp" not in page.text
    assert page.texts(".//article/header/b") == ["Reward -1", "Reward none"]
    assert [path.name for path in run.glob("report*")] == ["report.html"]


def test_totals_count_a_missing_status_as_zero(run):
    first = {"reward/code/passed": 1, "reward/code/timeout": 3, "time/train": 10, "time/generate": 20}
    second = {"reward/code/passed": 4, "reward/own/past_deadline": 1, "time/train": 10, "time/generate": 60}
    write(
        run / "metrics.jsonl", [{"step": 1, "time/step": 30} | first, {"step": 2, "time/step": 70} | second]
    )
    page = Page(write_report(run))
    assert page.readings("Verdicts of the code reward") == {"step 1": ["1", "3"], "step 2": ["4", "0"]}
    assert page.texts(".//tr") == [
        "passed 62.5% 5",
        "timeout 37.5% 3",
        "generate 80.0% 1 min 20 s",
        "train 20.0% 20 s",
    ]
    assert "Training time 1 min 40 s 50 s per step" in page.text
    assert page.readings("reward/own/past_deadline")["step 2"] == ["1"]
    assert set(Status) - set(VERDICT_COLOURS) == {Status.INFRASTRUCTURE_ERROR}


def test_a_long_run_is_thinned_and_keeps_its_spike(run):
    write(
        run / "metrics.jsonl", ({"step": n, "grad_norm": 951 if n == 4321 else 1} for n in range(1, 10_001))
    )
    write(run / "samples.jsonl", (group(n, range(10), "<" * 4000) for n in range(1, 31)))
    page = Page(path := write_report(run))
    readings = page.readings("Gradient norm")
    assert len(readings) == 200
    assert readings["steps 4301 to 4350"] == ["20 (1 to 951)"]
    steps = page.texts(".//details[@class='card group']/summary/b")
    assert (len(steps), steps[0], steps[-1]) == (12, "Step 1", "Step 30")
    rewards = page.texts(".//article/header/b")
    assert (len(rewards), rewards[0], rewards[7]) == (12 * 8, "Reward 9", "Reward 0")
    assert path.stat().st_size < 4e6


def test_text_stays_text(run):
    markup = "</pre></script><img src=x>'\"&amp;{{7*7}}é"
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["model"]["path"] = markup
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    text = markup + "\ud800\0\x1b\u202e"
    write(run / "metrics.jsonl", [{"step": 1, text: 1, f"filter/{text}": 1, f"time/{text}": 1}])
    write(run / "samples.jsonl", [group(1, text=text, name=text)])
    page, shown = Page(write_report(run)), markup + r"\ud800\x00\x1b\u202e"
    assert page.texts(".//article/pre") == [shown, f"test 1: {shown}"] * 2
    assert page.texts(".//pre[@class='prompt']") == page.texts(".//th") == [shown]
    assert page.readings(shown) == {"step 1": ["1"]}
    assert not [element for element in page.root.iter() if {"src", "href", "style"} & set(element.keys())]
    policy = page.root.find(".//meta[@http-equiv]").get("content")
    assert policy.startswith("default-src 'none'")
    for tag in ("style", "script"):
        (element,) = page.root.iter(tag)
        assert f"{tag}-src 'sha256-{b64encode(sha256(element.text.encode()).digest()).decode()}'" in policy


@settings(derandomize=True, deadline=None)
@given(st.lists(st.none() | st.floats() | st.floats(min_value=0), min_size=1, max_size=6))
def test_any_values_are_drawn_inside_the_chart(values):
    log = Log([{"step": step, "a": value} for step, value in enumerate(values)])
    chart = line_chart(log, "a", "", {"a": "a"})
    places = [float(part) for part in re.findall(r"[^Mhz ]+", " ".join(chart.series[0].paths.values()))]
    assert all(0 <= place <= 100 for place in [*places, *map(chart.y.percent, chart.y.ticks)])
    assert 2 <= len(chart.y.ticks) <= 8


def test_numbers_as_people_read_them():
    values = [-0.0, 0.1 + 0.2, 999.9, -53_210, 2e-5, 1e20]
    assert list(map(number, values)) == ["0", "0.3", "1k", "-53.2k", "2e-5", "1e+20"]
    assert list(map(duration, [0.5, 119.9, 3660, 90_000])) == ["0.5 s", "2 min 0 s", "1 h 1 min", "1 d 1 h"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.yaml", "model: [", "not the config that a run writes"),
        ("metrics.jsonl", "{\n", "metrics.jsonl has a line that is not JSON"),
        ("eval.jsonl", "[]\n", "eval.jsonl has a line without a step"),
        ("samples.jsonl", "{}\n", "samples.jsonl has a line that is not a sample group"),
    ],
)
def test_a_damaged_file_is_named_and_the_last_report_kept(run, name, text, message):
    earlier = write_report(run).read_text()
    (run / name).write_text(text)
    with pytest.raises(UserError, match=message):
        write_report(run)
    assert (run / "report.html").read_text() == earlier


def test_wrong_paths_are_refused(run):
    with pytest.raises(UserError, match="Give the folder of a started run"):
        write_report(run / "absent")
    assert not (run / "absent").exists()
    with pytest.raises(UserError, match=r"ends in \.html"):
        write_report(run, run / "config.yaml")
    with pytest.raises(UserError, match="Choose another file"):
        write_report(run, run / "config.yaml" / "page.html")
