npm: '@anthropic-ai/claude-code'
version: '2.1.358'
command: >-
  exec "$TRIALFLOW_AGENT_DIR"/node_modules/@anthropic-ai/claude-code-linux-*64/claude
  --print --output-format stream-json --verbose --dangerously-skip-permissions <"$TRIALFLOW_INSTRUCTION_FILE"
env:
  ANTHROPIC_MODEL: policy
  CLAUDE_CONFIG_DIR: ${TRIALFLOW_AGENT_HOME}
  CLAUDE_CODE_MAX_CONTEXT_TOKENS: ${TRIALFLOW_CONTEXT_LENGTH}
  # That header is a system block which differs from one run to the next.
  CLAUDE_CODE_ATTRIBUTION_HEADER: '0'
  CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: '1'
  DISABLE_AUTOUPDATER: '1'
  # Anthropic's servers load the tools that a search finds.
  ENABLE_TOOL_SEARCH: 'false'
  # Without it, root may not skip permissions.
  IS_SANDBOX: '1'
  API_TIMEOUT_MS: '2000000000'
