/** The parts of the task format that need something of a back end. One that a back end does not declare is refused. */
import { relative } from 'node:path';
import type { Environment } from './environment';
import type { Task } from './task';

/**
 * - `own-root`: absolute paths are the sandbox's own, so artifacts can be taken from one sandbox and put into another.
 * - `compose`: `Sandbox.sidecars`.
 * - `network-switch`: `Sandbox.setNetwork`.
 * - `network-allowlist`: a `Network` that is a list, as the sandbox starts and in `setNetwork`.
 * - `gpus`: `environment.gpus`.
 */
export type Feature = 'own-root' | 'compose' | 'network-switch' | 'network-allowlist' | 'gpus';

type Need = [feature: Feature, field: string, isAsked: unknown];

function environmentNeeds(task: Task, table: string, environment: Environment | undefined): Need[] {
  const { composeFile, gpus, switchesNetwork, hasAllowlist } = environment ?? {};
  return [
    ['compose', relative(task.dir, composeFile ?? ''), composeFile],
    ['gpus', `${table}.gpus`, gpus],
    ['network-allowlist', 'network_mode = "allowlist"', hasAllowlist],
    [
      'network-switch',
      `an agent.network_mode or verifier.network_mode other than that of [${table}]`,
      switchesNetwork,
    ],
  ];
}

/** The fields of one step of a task that need a feature which is not among `declared`. */
export function missingFeatures(task: Task, declared: readonly Feature[] = []): string[] {
  const needs: Need[] = [
    ...environmentNeeds(task, 'environment', task.environment),
    ...environmentNeeds(task, 'verifier.environment', task.verifier.environment),
    ['own-root', 'verifier.environment_mode = "separate"', task.verifier.environment],
    ['own-root', 'artifacts', task.artifacts.length],
    ['own-root', 'environment.skills_dir', task.environment.skillsDir],
  ];
  return needs.flatMap(([feature, field, isAsked]) => (isAsked && !declared.includes(feature) ? field : []));
}
