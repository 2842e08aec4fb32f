"""The real mini-swe-agent and Jinja2, v1 or v2, as the reference. Takes a JSON request on standard input."""

import json
import os
import sys
import tempfile
from pathlib import Path

os.environ |= {"MSWEA_SILENT_STARTUP": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "OPENAI_API_KEY": "none"}

import minisweagent
import yaml
from jinja2 import StrictUndefined, Template


def render(source: str, settings: dict, samples: list[dict]) -> list[str]:
    template = Template(source, undefined=StrictUndefined)
    return [template.render(**settings | sample) for sample in samples]


def play(file: str, base_url: str, task: str, is_text: bool) -> None:
    """Runs its own agent, model class and local environment against the endpoint."""
    from minisweagent.agents.default import DefaultAgent
    from minisweagent.environments.local import LocalEnvironment
    from minisweagent.models import get_model

    config = yaml.safe_load(Path(file).read_text())
    config["agent"].pop("mode", None)
    is_v2 = not minisweagent.__version__.startswith("1.")
    settings = config.get("model", {}) | {
        "model_class": "litellm_textbased" if is_v2 and is_text else "litellm",
        "model_name": "openai/scripted",
        "model_kwargs": {"api_base": base_url},
        "cost_tracking": "ignore_errors",
    }
    with tempfile.TemporaryDirectory() as cwd:
        environment = LocalEnvironment(cwd=cwd, env=config["environment"].get("env", {}))
        DefaultAgent(get_model(config=settings), environment, **config["agent"]).run(task)


request = json.load(sys.stdin)
for run in request.get("play", []):
    play(**run)
answer = {
    "configs": sorted(map(str, (Path(minisweagent.__file__).parent / "config").rglob("*.yaml"))),
    "rendered": [render(**case, samples=request["samples"]) for case in request.get("render", [])],
}
print(f"\n{json.dumps(answer)}")
