"""The benchmarks use private names, so those that need a GPU run here on a tiny model."""

import json

import pytest
from click.testing import CliRunner
from gguf import GGMLQuantizationType as Q

from benchmarks import against_llama_cpp, formats, simulated_drafts, stages
from tests.support.drafting import make_every_draft_pay
from tests.support.models import write_random_model


def test_the_comparison_runs(tmp_path):
    sizes = {"dim": 64, "ffn": 32, "layers": 1, "vocab": 4096, "context": 2048}
    model = write_random_model(tmp_path / "m.gguf", "qwen3moe", formats=Q.Q8_0, **sizes)
    flags = "--only ds4run --tests single,append,sequences,pause --rounds 1 --threads 1 --prompt 16"
    flags += " --steps 4 --appended 1,2 --sequences 2 --document 64"
    output = tmp_path / "rows.json"
    result = CliRunner().invoke(
        against_llama_cpp.main, [str(model), *flags.split(), "--json", str(output)]
    )
    assert result.exit_code == 0, result.output
    rows = json.loads(output.read_text())
    assert [row["test"] for row in rows] == ["single", "append", "sequences", "pause"]
    assert set(rows[2]["medians"]) == {"2 eval", "2 generate", "2 served"}


@pytest.mark.parametrize("turns", ["--rounds 2", "--rounds 1 --apart"])
def test_simulated_drafts_are_accepted_as_stated(tmp_path, monkeypatch, turns):
    make_every_draft_pay(monkeypatch, longest=2)
    model = write_random_model(tmp_path / "m.gguf", "qwen3.6", formats=Q.Q8_0, vocab=4096)
    flags = f"--device cpu --acceptance 0,1 --prompt 8 --settling 4 --steps 12 {turns}"
    picture = tmp_path / "gain.png"
    result = CliRunner().invoke(
        simulated_drafts.main, [str(model), *flags.split(), "--plot", str(picture)]
    )
    assert result.exit_code == 0, result.output
    counts = [line.split("|")[5:7] for line in result.output.splitlines() if "0% |" in line]
    counts = [tuple(map(int, each)) for each in counts if each[0].strip()]
    assert counts == [(24, 0), (8, 8)] * 2
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_stages_are_timed_against_one_stage_and_llama_cpp(tmp_path):
    sizes = {"dim": 64, "ffn": 32, "vocab": 4096}
    model = write_random_model(tmp_path / "m.gguf", "qwen3moe", formats=Q.Q8_0, **sizes)
    flags = [str(model), "--device", "cpu", "--steps", "4", "--prompt", "16", "--rounds", "1"]
    for command, rows in ((["local", "--replies", "2"], 4), (["cpu-layers", "--threads", "1"], 2)):
        result = CliRunner().invoke(stages.main, [*command, *flags])
        assert result.exit_code == 0, result.output
        assert sum(line.endswith("%") for line in result.output.splitlines()) == rows


def test_the_formats_are_timed():
    flags = "--device cpu --layer 2 256 256 1 --mib 1 --tokens 1 --rounds 1 --bandwidth 1"
    result = CliRunner().invoke(formats.main, ["Q2_0", "FP8", *flags.split(), "--llama-cpp"])
    assert result.exit_code == 0, result.output
    assert [line.split()[0] for line in result.output.splitlines()[-2:]] == ["Q2_0", "FP8"]
