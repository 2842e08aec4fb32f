npm: opencode-ai
version: '1.19.5'
# Its search tools would download ripgrep.
runtime: [ripgrep]
command: >-
  PATH=$PATH:$TRIALFLOW_AGENT_DIR/runtime/bin exec "$TRIALFLOW_AGENT_DIR"/node_modules/opencode-linux-*64/bin/opencode
  run --pure --auto --format json --title trial --model trialflow/policy <"$TRIALFLOW_INSTRUCTION_FILE"
env:
  OPENCODE_CONFIG: ${TRIALFLOW_AGENT_HOME}/opencode.json
  OPENCODE_DISABLE_AUTOUPDATE: '1'
  OPENCODE_DISABLE_DEFAULT_PLUGINS: '1'
  OPENCODE_DISABLE_LSP_DOWNLOAD: '1'
  OPENCODE_DISABLE_MODELS_FETCH: '1'
  # It has no variable of its own for these.
  XDG_CACHE_HOME: ${TRIALFLOW_AGENT_HOME}/cache
  XDG_CONFIG_HOME: ${TRIALFLOW_AGENT_HOME}/config
  XDG_DATA_HOME: ${TRIALFLOW_AGENT_HOME}/data
  XDG_STATE_HOME: ${TRIALFLOW_AGENT_HOME}/state
files:
  opencode.json: |
    {
      "snapshot": false,
      "provider": {
        "trialflow": {
          "npm": "@ai-sdk/openai-compatible",
          "options": { "baseURL": "${OPENAI_BASE_URL}", "apiKey": "${OPENAI_API_KEY}", "timeout": false },
          "models": { "policy": { "limit": { "context": ${TRIALFLOW_CONTEXT_LENGTH}, "output": 8192 } } }
        }
      }
    }
