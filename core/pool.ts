import { z } from 'zod';
import { agentConfigSchema } from './agent-config';

/** A task queue, with what its trials may use. It holds the names of secrets and never their values. */
export const poolSchema = z.object({
  task_queue: z.string(),
  sandbox: z.string(),
  /** Host variables that tasks may read. */
  allow_env: z.array(z.string()),
  /** Keys with which a Compose file may reach the host. */
  allow_compose: z.array(z.string()).optional(),
  /** For each endpoint, the variable that holds its key. */
  policy_keys: z.record(z.string(), z.string()),
  /** The absolute path of the tool registry. Without one, the tools are the built-ins. */
  tools_file: z.string().optional(),
  /** Read from --agent-config at the start, so that an edit to the file changes no trial midway. */
  agent_config: agentConfigSchema.optional(),
  /** It belongs to `trialflow run`, whose trials name their task by path. */
  batch: z.boolean(),
});
export type Pool = z.output<typeof poolSchema>;
