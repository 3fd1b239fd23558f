import base64
import json
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
import yaml
from markdown_it import MarkdownIt
from safetensors.torch import load_file, save_file

import flash as api
from flash.export import weights
from flash.export.target import drafting
from tests import tiny
from tests.conftest import wait_until
from tests.finished_run import adapted, asked

WEIGHTS = "adapter_model.safetensors"
TOKENS = torch.tensor([[5, 80, 33, 120, 7]])


def scale_adapter(run, factor):
    tensors = load_file(run.adapter / WEIGHTS)
    scaled = {name: t * (factor if "lora_B" in name else 1) for name, t in tensors.items()}
    save_file(scaled, run.adapter / WEIGHTS)


@pytest.mark.parametrize("words", [[], ["--merge"]])
def test_the_cards_own_code_loads_the_trained_model(run, flash, tiny_model, monkeypatch, words):
    result = flash("export", "--to", "out", "--json", *words).json
    assert result["check"]["share"] < 1e-3 and result["check"]["adapter_effect"] > 0.01
    assert sorted(path.name for path in Path("out").iterdir()) == result["files"]
    card = Path("out/README.md").read_text()
    assert str(tiny_model.parent) not in card and str(run.path.parent) not in card
    assert (
        f"{run.metrics('eval')[-1]['eval_reward']:.3f}" in card and "| train.jsonl | 24 |" in card
    )
    monkeypatch.chdir("out")
    # The card knows a base model that is a folder only by its name.
    Path(tiny_model.name).symlink_to(tiny_model)
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], names := {})
    assert names["messages"] == asked("Hello")
    expected = adapted(tiny_model, run.adapter)(TOKENS).logits
    torch.testing.assert_close(names["model"](TOKENS).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["gpt2", "qwen3", "qwen2_moe"])
def test_transposed_tied_and_routed_weights_merge(project, children_here, family):
    model = tiny.save_model(project / family, family, template=None)
    run = api.train("sft", None, {"model": model, "data.eval": None}, quiet=True)
    merged = adapted(run.export("out", merge=True, quiet=True))
    expected = adapted(model, run.adapter)(TOKENS).logits
    torch.testing.assert_close(merged(TOKENS).logits, expected, atol=1e-4, rtol=0)


def test_bfloat16_is_kept_unless_it_would_round_the_adapter_away(run, flash, project, tiny_model):
    adapted(tiny_model).bfloat16().save_pretrained(project / "narrow")
    tiny.save_tokenizer(project / "narrow")
    before = (project / "narrow" / "model.safetensors").read_bytes()
    words = ("export", "model=narrow", "--merge", "--json", "--to")
    strong = flash(*words, "strong")
    assert strong.json["dtype"] == "bfloat16" and "other weights" in strong.err
    scale_adapter(run, 1e-3)
    faint = flash(*words, "faint")
    assert faint.json["dtype"] == "float32" and "Rounding to bfloat16" in faint.err
    refused = flash(*words, "forced", "--dtype", "bfloat16")
    assert refused.code == 1 and "--dtype float32" in refused.err
    assert not list(project.glob("*forced*"))
    assert (project / "narrow" / "model.safetensors").read_bytes() == before


def alpha_of_zero(write):
    def broken(base, config, folder):
        write(base, config, folder)
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"lora_alpha": 0}))

    return broken


def the_base_alone(_):
    return lambda base, config, folder, dtype: adapted(base.folder).save_pretrained(folder)


@pytest.mark.parametrize(
    "writer, fault, words",
    [("write_adapter", alpha_of_zero, []), ("write_merged", the_base_alone, ["--merge"])],
)
def test_a_wrong_export_is_caught_and_the_earlier_one_stays(
    run, flash, monkeypatch, writer, fault, words
):
    flash("export", "--to", "out")
    earlier = {path.name: path.read_bytes() for path in Path("out").iterdir()}
    monkeypatch.setattr(weights, writer, fault(getattr(weights, writer)))
    result = flash("export", "--to", "out", "--overwrite", *words)
    assert result.code == 1 and "by 100% of what the adapter changes" in result.err
    assert {path.name: path.read_bytes() for path in Path("out").iterdir()} == earlier


def test_a_checkpoint_that_is_pruned_once_copied_is_exported(run, flash, monkeypatch):
    def prune_first(*given):
        shutil.rmtree(run.path / "checkpoints" / "step-4")
        write(*given)

    write = weights.write_tokenizer
    monkeypatch.setattr(weights, "write_tokenizer", prune_first)
    assert flash("export", "letters/step-4", "--to", "out", "--json").json["step"] == 4


KILLED = """
import os, pathlib, sys, psutil
from flash.export.target import drafting
with drafting(pathlib.Path("out"), False) as draft:
    (draft / "weights").touch()
    if sys.argv[1] == "with its helper":
        psutil.Process().children()[0].kill()
    os.kill(os.getpid(), 9)
"""


def test_a_killed_export_leaves_no_folder_for_good(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED, "alone"], cwd=tmp_path, check=False)
    wait_until(lambda: not any(tmp_path.iterdir()), 20)
    with drafting(tmp_path / "live", False) as live:
        subprocess.run([sys.executable, "-c", KILLED, "with its helper"], cwd=tmp_path, check=False)
        assert len(list(tmp_path.iterdir())) == 2
        with drafting(tmp_path / "next", False):
            assert live.is_dir()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["live", "next"]


def test_an_adapter_that_changes_nothing_is_not_exported(run, flash):
    scale_adapter(run, 0)
    assert "nothing to export" in flash("export", "--to", "out", "--merge").err


def test_only_an_earlier_export_is_ever_replaced(run, flash):
    assert flash("export", "--to", "out").code == 0
    assert "--overwrite" in flash("export", "--to", "out").err
    assert flash("export", "--to", "out", "--merge", "--overwrite").code == 0
    assert not Path("out", WEIGHTS).exists() and Path("out/model.safetensors").exists()
    Path("out/Modelfile").write_text("mine")
    for target in ("out", run.path, ".", "flash.yaml"):
        assert flash("export", "--to", target, "--overwrite").code == 2
    assert Path("out/Modelfile").read_text() == "mine"


def test_the_card_holds_this_adapters_evaluations_and_users_text_as_text(run, children_here):
    hostile = "````\n<script>alert(1)</script>\n# Heading hf_" + "a" * 30
    data = Path("test.jsonl").rename("<b>x|y_.jsonl")
    run.evaluate(data=data, quiet=True)
    run.checkpoints[4].evaluate(data=data, measure="loss", quiet=True)
    card = (run.export("out", {"data.system_prompt": hostile}) / "README.md").read_text()
    _, front, body = card.split("---\n", 2)
    page = MarkdownIt("commonmark").enable("table").render(body)
    assert yaml.safe_load(front)["library_name"] == "peft"
    assert "<td>reward, 16 rows of &lt;b&gt;x|y_.jsonl" in page and "loss, 16 rows" not in page
    assert "<script>" not in page and page.count("<h1>") == 1 and "hf_aaa" not in card


class Hub(BaseHTTPRequestHandler):
    """The calls of a push. `server.repository` is None, or what is known of the only one."""

    def do_GET(self):
        repository = self.server.repository
        if self.path == "/api/whoami-v2":
            self.reply({"name": "me"})
        elif repository is None or not self.path.startswith("/api/models/me/letters"):
            self.reply({}, 404)
        elif "/tree/" in self.path:
            self.reply(
                [{"type": "file", "path": n, "size": 1, "oid": "0"} for n in self.server.files]
            )
        else:
            siblings = [{"rfilename": name} for name in self.server.files]
            self.reply({"id": "me/letters", "siblings": siblings, **repository})

    def do_POST(self):
        body, url = (
            self.rfile.read(int(self.headers["Content-Length"])),
            f"{self.server.url}/me/letters",
        )
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            is_private = asked.get("private") or asked.get("visibility") == "private"
            self.server.repository = self.server.repository or {"private": is_private}
            self.reply({"url": url})
        elif "/preupload/" in self.path:
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            self.reply({"files": [{"path": f["path"], **plain} for f in json.loads(body)["files"]]})
        elif "/commit/" in self.path and self.server.refuses_commits:
            self.reply({"error": "no room"}, 403)
        elif "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    self.server.files[line["value"]["path"]] = base64.b64decode(
                        line["value"]["content"]
                    )
                elif line["key"] == "deletedFile":
                    del self.server.files[line["value"]["path"]]
            self.reply({"commitUrl": f"{url}/commit/{'0' * 40}", "commitOid": "0" * 40})
        else:
            self.reply({})

    def reply(self, value, status=200):
        self.send_response(status)
        self.send_header("X-Error-Code", "RepoNotFound" * (status == 404))
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    from huggingface_hub import constants

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.repository, server.files, server.refuses_commits = None, {}, False
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "hf_" + "x" * 30)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_push_is_private_and_replaces_nothing_unasked(run, flash, hub):
    words = ("export", "--merge", "--push", "letters", "--to")
    assert flash(*words, "out", "--json").json["url"] == f"{hub.url}/me/letters"
    assert hub.repository == {"private": True}
    assert hub.files == {path.name: path.read_bytes() for path in Path("out").iterdir()}
    assert "already holds files" in flash(*words, "again").err
    hub.files |= {WEIGHTS: b"stale", "notes.md": b"mine"}
    assert flash(*words, "out", "--overwrite").code == 0
    assert WEIGHTS not in hub.files and hub.files["notes.md"] == b"mine"
    hub.repository["private"] = False
    assert "is public. Add --public" in flash(*words, "again", "--overwrite").err
    assert not Path("again").exists()


def test_a_push_that_fails_leaves_the_export(run, flash, hub):
    hub.refuses_commits = True
    result = flash("export", "--merge", "--push", "me/letters", "--public", "--to", "out")
    assert result.code == 1 and "did not reach me/letters" in result.err
    assert hub.repository == {"private": False} and Path("out/model.safetensors").exists()
    assert "Add --merge" in flash("export", "--push", "me/letters", "--to", "other").err
