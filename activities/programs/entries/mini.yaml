pip: mini-swe-agent
version: '2.4.6'
runtime: [python=3.12]
# It takes the task only as an argument, and Linux limits those to 128 KiB.
command: |
  exec "$TRIALFLOW_AGENT_DIR/runtime/bin/python" -I -c '
  import os, runpy, sys
  sys.argv.append("--task=" + open(os.environ["TRIALFLOW_INSTRUCTION_FILE"], encoding="utf-8").read())
  runpy.run_module("minisweagent.run.mini", run_name="__main__")
  ' --model openai/policy --yolo --exit-immediately
env:
  MSWEA_GLOBAL_CONFIG_DIR: ${TRIALFLOW_AGENT_HOME}
  MSWEA_CONFIGURED: 'true'
  MSWEA_COST_TRACKING: ignore_errors
  LITELLM_LOCAL_MODEL_COST_MAP: 'True'
