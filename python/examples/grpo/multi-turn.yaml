# Laid over agent.yaml. An instruction has a line for each chore, and each turn is given the next.
agent:
  system_template: |-
    Reply with only a bash code block.
    ```bash
    ls
    ```
  instance_template: &next_chore '{{ task.split("\n")[n_model_calls:n_model_calls + 1] | join }}'
model:
  observation_template: *next_chore
  format_error_template: *next_chore
