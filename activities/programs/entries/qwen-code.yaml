npm: '@qwen-code/qwen-code'
version: '0.24.4'
runtime: [nodejs=22]
command: >-
  exec "$TRIALFLOW_AGENT_DIR/runtime/bin/node" "$TRIALFLOW_AGENT_DIR/node_modules/@qwen-code/qwen-code/cli-entry.js"
  --yolo --auth-type openai --output-format stream-json <"$TRIALFLOW_INSTRUCTION_FILE"
env:
  OPENAI_MODEL: policy
  QWEN_HOME: ${TRIALFLOW_AGENT_HOME}
  QWEN_CODE_SUPPRESS_YOLO_WARNING: '1'
  # A pause may outlast any of its limits.
  QWEN_CODE_API_TIMEOUT_MS: '2000000000'
  QWEN_STREAM_IDLE_TIMEOUT_MS: '2000000000'
  QWEN_STREAM_MAX_LIFETIME_MS: '2000000000'
files:
  settings.json: |
    {
      "general": { "enableAutoUpdate": false },
      "privacy": { "usageStatisticsEnabled": false },
      "model": { "generationConfig": { "contextWindowSize": ${TRIALFLOW_CONTEXT_LENGTH} } }
    }
