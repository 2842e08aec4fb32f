import { z } from 'zod';
import { agentConfigSchema } from './agent-config';

/** Where a pool's pods are, and how they are made. */
const kubernetesSchema = z
  .object({
    /** Files, as in KUBECONFIG. */
    kubeconfig: z.string(),
    context: z.string(),
    namespace: z.string(),
    template_file: z.string(),
    verifier_priority: z.string(),
    /** Where built images go. */
    registry: z.string(),
    buildkit: z.string(),
  })
  .partial();
export type KubernetesSettings = z.output<typeof kubernetesSchema>;

/** A task queue, with what its trials may use. It holds the names of secrets and never their values. */
export const poolSchema = z.object({
  task_queue: z.string(),
  sandbox: z.string(),
  /** Settled as its worker starts, so that another can finish its trials, whatever that one's own flags and context. */
  kubernetes: kubernetesSchema.optional(),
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

/** All that tells one provider of sandboxes from another. */
export type Place = Pick<Pool, 'sandbox' | 'kubernetes'>;
