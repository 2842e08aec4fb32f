"""Opens an exported job with Harbor's own models, validator and viewer, and prints what they found
as JSON."""

import json
import sys
from pathlib import Path

from fastapi.testclient import TestClient
from harbor.models.job.config import JobConfig
from harbor.models.job.result import JobResult, JobStats
from harbor.models.trial.artifact_manifest import ArtifactManifest
from harbor.models.trial.config import TrialConfig
from harbor.models.trial.result import TrialResult
from harbor.utils.pass_at_k import compute_pass_at_k_by_evals
from harbor.utils.trajectory_validator import TrajectoryValidator
from harbor.viewer.server import create_app

job = Path(sys.argv[1])
JobConfig.model_validate_json((job / "config.json").read_text())
stated = JobResult.model_validate_json((job / "result.json").read_text()).stats
for config in job.glob("*/config.json"):
    TrialConfig.model_validate_json(config.read_text())
results = [TrialResult.model_validate_json(file.read_text()) for file in sorted(job.glob("*/result.json"))]
computed = JobStats.from_trial_results(results)
for key, rates in compute_pass_at_k_by_evals(results).items():
    computed.evals[key].pass_at_k = rates

for manifest in job.rglob("artifacts/manifest.json"):
    ArtifactManifest(entries=json.loads(manifest.read_text()))

problems = []
trajectories = list(job.rglob("agent/trajectory.json"))
for file in trajectories:
    validator = TrajectoryValidator()
    if not validator.validate(file):
        problems += validator.get_errors()

viewer = TestClient(create_app(job.parent), base_url="http://127.0.0.1")


def view(path: str) -> object:
    response = viewer.get(f"/api/jobs{path}")
    response.raise_for_status()
    return response.json()


def comparable(stats: JobStats) -> object:
    dumped = stats.model_dump(mode="json")
    for of_agent in dumped["evals"].values():
        del of_agent["metrics"]
        for ids in of_agent["exception_stats"].values():
            ids.sort()
        for by_value in of_agent["reward_stats"].values():
            for value in list(by_value):
                by_value[str(float(value))] = sorted(by_value.pop(value))
    return dumped


found = {
    "stated": comparable(stated),
    "computed": comparable(computed),
    "valid_rewards": {result.trial_name: result.reward_valid for result in results},
    "trajectories": len(trajectories),
    "problems": problems,
    "jobs": view(""),
    "tasks": view(f"/{job.name}/tasks"),
    "trials": view(f"/{job.name}/trials"),
    "pages": {
        result.trial_name: {
            page: view(f"/{job.name}/trials/{result.trial_name}/{page}")
            for page in ("trajectory", "verifier-output")
        }
        for result in results
    },
}
print(json.dumps(found))
