folder: tiny
runtime: [python=3.12]
command: exec "$TRIALFLOW_AGENT_DIR/runtime/bin/python" -I "$TRIALFLOW_AGENT_DIR/agent.py"
