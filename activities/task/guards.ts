import type { Guards } from '../../core/request';
import type { Task } from './task';

/** The task as a request's guards change it, for the agent's sandbox. */
export function guarded(task: Task, guards: Guards): Task {
  if (!guards.no_network) return task;
  // It stays off for a verifier in the same sandbox, where a process of the agent's could use it.
  return {
    ...task,
    environment: { ...task.environment, network: false, switchesNetwork: false, hasAllowlist: false },
  };
}
