# Set USER_MODEL_URL and USER_MODEL for the worker, and put what the user knows in a request's metadata.user_knows.
tools:
  - builtin: bash
  - name: ask_user
    module: ask-user.ts
    service: true
    repeatable: true
    timeout_sec: 120
