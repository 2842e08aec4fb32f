npm: '@openai/codex'
version: '0.177.3'
command: |
  vendor=$(echo "$TRIALFLOW_AGENT_DIR"/node_modules/@openai/codex-linux-*/vendor/*)
  PATH=$PATH:$vendor/codex-path exec "$vendor/bin/codex" exec --json --skip-git-repo-check \
    --dangerously-bypass-approvals-and-sandbox - <"$TRIALFLOW_INSTRUCTION_FILE"
env:
  CODEX_HOME: ${TRIALFLOW_AGENT_HOME}
files:
  config.toml: |
    model = "policy"
    model_provider = "trialflow"
    model_context_window = ${TRIALFLOW_CONTEXT_LENGTH}
    check_for_update_on_startup = false
    analytics.enabled = false
    web_search = "disabled"

    [model_providers.trialflow]
    name = "trialflow"
    base_url = "${OPENAI_BASE_URL}"
    env_key = "OPENAI_API_KEY"
    wire_api = "responses"
