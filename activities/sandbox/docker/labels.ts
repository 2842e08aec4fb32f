import type { SandboxRef } from '../sandbox';

export const LABEL = {
  host: 'trialflow.host',
  trial: 'trialflow.trial',
  role: 'trialflow.role',
  expires: 'trialflow.expires',
  /** On a container that has a way out only at times: the network that is that way. */
  egress: 'trialflow.egress',
  /** On a container that keeps others to an allowlist. */
  gate: 'trialflow.gate',
  /** On the agent's container of a task with an allowlist: how many gates its sandbox has. */
  gates: 'trialflow.gates',
  /** On the agent's container of a Compose project: how many containers the project has. */
  containers: 'trialflow.containers',
};

/** What every container, network and volume of one sandbox carries. */
export const labelsOf = (hostId: string, { trialId, role }: SandboxRef): Record<string, string> => ({
  [LABEL.host]: hostId,
  [LABEL.trial]: trialId,
  [LABEL.role]: role,
});

/** The engine's filter for things that have all of `labels`. */
export const having = (labels: Record<string, string>): { label: string[] } => ({
  label: Object.entries(labels).map(([name, value]) => `${name}=${value}`),
});
