import { existsSync } from 'node:fs';
import { join, relative } from 'node:path';
import { InputError, messageOf } from '../../core/errors';
import type { TrialSpec } from '../../core/request';
import { MAIN_SERVICE } from '../task/config';
import { missingFeatures } from '../task/features';
import { guarded } from '../task/guards';
import { requestEnv, resolveEnv, resolveWithin } from '../task/host-env';
import { checkScript } from '../task/read';
import { asVerifierTask, loadTaskSteps, type Task } from '../task/task';
import type { SandboxProvider } from './sandbox';

export interface Venue {
  sandbox: string;
  provider: SandboxProvider;
  allowEnv: string[];
}

interface Wanted extends Pick<TrialSpec, 'guards' | 'regrade_of' | 'instruction' | 'env' | 'checkpoints'> {
  agent: { name: string };
  verify?: TrialSpec['verify'];
}

function failureOf(check: () => unknown): string[] {
  try {
    check();
    return [];
  } catch (error) {
    return [messageOf(error)];
  }
}

/** Why this host cannot run a task as a request wants. Empty if it can. */
export function obstacles(task: Task, wanted: Wanted, venue: Venue): string[] {
  const { guards } = wanted;
  // There the agent can read the whole machine, and a repository may be the user's own.
  if (venue.sandbox === 'local' && (guards.prune_git_future || guards.no_network))
    return [
      'The local sandbox isolates nothing, so it cannot hide git history or the network. Use another --sandbox.',
    ];
  if (task.unsupported.length > 0)
    return [
      `trialflow does not support ${task.unsupported.join(', ')}. Remove it from the task, or leave the task out.`,
    ];
  const steps = task.plan ? loadTaskSteps(task.dir) : [task];
  if (steps.length > 1 && (wanted.verify === 'fresh' || wanted.regrade_of !== undefined))
    return [
      'One patch cannot stand for the several steps of this task, so it cannot be verified "fresh" or regraded.',
    ];
  if (steps.length > 1 && guards.prune_git_future)
    return ["A later step's setup may add to git's future or need it, so this task's cannot be pruned."];
  if (steps.length > 1 && wanted.instruction !== undefined)
    return [
      'One "instruction" cannot stand for the several steps of this task. Upload an edited task instead.',
    ];
  if (wanted.checkpoints && task.environment.composeFile !== undefined)
    return ['"checkpoints" does not go with a Compose task: the state of its other services cannot be kept.'];
  return [
    ...failureOf(() => requestEnv(wanted.env, venue.allowEnv)),
    ...new Set(steps.flatMap((step) => stepObstacles(guarded(step, guards), wanted.agent.name, venue))),
  ];
}

function stepObstacles(task: Task, agent: string, { sandbox, provider, allowEnv }: Venue): string[] {
  const sandboxes = [task, asVerifierTask(task) ?? []].flat();
  const found = [
    ...missingFeatures(task, provider.features),
    ...sandboxes.flatMap((each) => provider.gaps(each).refused),
  ].map(
    (gap) => `The ${sandbox} sandbox does not support ${gap}. Use another --sandbox, or change the task.`,
  );
  const sidecar = [...task.artifacts, ...task.verifier.collect].find(
    ({ service }) => service !== MAIN_SERVICE,
  );
  if (sidecar && task.environment.composeFile === undefined)
    found.push(
      `The task names the service "${sidecar.service}", but has no environment/docker-compose.yaml.`,
    );

  const attempt = (check: () => unknown): void => void found.push(...failureOf(check));
  for (const env of [...sandboxes.map((each) => each.environment.env), task.verifier.env])
    attempt(() => resolveEnv(env, allowEnv));
  for (const server of agent === 'tool' ? task.environment.mcpServers : [])
    if ('headers' in server) attempt(() => resolveWithin(server.headers, allowEnv));
  if (agent === 'oracle') {
    const script = join(task.solution.dir, 'solve.sh');
    if (existsSync(script)) attempt(() => checkScript(script));
    else found.push(`The oracle agent needs ${relative(task.dir, script)}, which is missing.`);
    attempt(() => resolveEnv(task.solution.env, allowEnv));
  }
  return found;
}

export function assertRunnable(task: Task, wanted: Wanted, venue: Venue): void {
  const [obstacle] = obstacles(task, wanted, venue);
  if (obstacle !== undefined) throw new InputError(`${task.dir}: ${obstacle}`);
}
