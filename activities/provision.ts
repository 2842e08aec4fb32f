import { existsSync } from 'node:fs';
import type { Deadlines } from '../core/deadlines';
import { TrialError } from '../core/errors';
import { hasArtifacts } from './artifacts/collect';
import { assertHasTar } from './artifacts/restore';
import { writeOnce } from './files';
import type { Host } from './host';
import type { Sandbox } from './sandbox/sandbox';
import { awaitHealth } from './setup/healthcheck';
import { prepareStep } from './setup/task-step';
import type { Lease } from './slots/lease';
import { pruneGitFuture } from './snapshot/prune-future';
import type { StepContext } from './steps';
import { guarded } from './task/guards';
import { consentOf, resolveEnv } from './task/host-env';
import { loadTaskStep, loadTaskSteps, type Task } from './task/task';
import { WorkClock } from './work-clock';

/** The sandbox that the agent works in. */
export const MAIN = 'main';

export function mainSandbox(host: Host, lease: Lease): Promise<Sandbox> {
  return host.provider(lease.data.pool.sandbox).open({ trialId: lease.id, role: MAIN });
}

/** Destroys the trial's other sandboxes, so that they do not share its one slot with the next. */
export async function destroyAllBut(
  host: Host,
  context: StepContext,
  isKept: (role: string) => boolean,
): Promise<void> {
  const provider = host.provider(context.lease.data.pool.sandbox);
  for (const ref of await provider.list(context.lease.id)) {
    context.assertCurrent();
    if (!isKept(ref.role)) await provider.destroy(ref);
  }
}

/** The task's current step, as the sandbox `role` is to have it. */
export function taskIn(lease: Lease, role: string): Task {
  const task = loadTaskStep(lease.data.task_dir, lease.taskStep);
  const { guards, verify } = lease.data.spec;
  // Credit compares like with like, so its sandboxes have the network that the final verdict had.
  return role === MAIN || verify === 'task' ? guarded(task, guards) : task;
}

/** What comes between a sandbox's start and its agent's. `forWork` is false in a verifier's own sandbox. */
async function setUp(sandbox: Sandbox, context: StepContext, task: Task, forWork: boolean): Promise<void> {
  const { healthcheck } = task.environment;
  const label = 'environment.healthcheck';
  const unhealthy = healthcheck && (await awaitHealth(sandbox, context, healthcheck, { label }));
  if (unhealthy !== undefined) throw new TrialError('sandbox', unhealthy);
  if ((task.plan ? loadTaskSteps(task.dir) : [task]).some(hasArtifacts)) await assertHasTar(sandbox, context);
  const unready = forWork ? await prepareStep(sandbox, context, task) : undefined;
  if (unready !== undefined) throw new TrialError('task', unready);
  // In a verifier's sandbox too, where the code under test could read it.
  if (context.lease.data.spec.guards.prune_git_future) await pruneGitFuture(sandbox, context);
}

/** Makes a sandbox for the trial's task, or for its separate `verifier`. It adopts the one that an earlier attempt made. */
export async function provision(
  host: Host,
  context: StepContext,
  role: string,
  limits: Deadlines,
  verifier?: Task,
): Promise<Sandbox> {
  const { lease } = context;
  const task = verifier ?? taskIn(lease, role);
  const { environment } = task;
  const { timeouts } = lease.data;
  const provider = host.provider(lease.data.pool.sandbox);
  const ref = { trialId: lease.id, role };
  const readyFile = lease.path(`ready-${role}`);
  // If it has gone since, that is a loss to report and not a reason to make another.
  if (existsSync(readyFile)) return provider.open(ref);

  const expiry = new AbortController();
  const clock = new WorkClock();
  clock.after(1000 * timeouts.build_sec, () => expiry.abort());
  try {
    const env = resolveEnv(environment.env, lease.data.pool.allow_env);
    const expiresAt = limits.deadline_at + limits.cleanup_ms;
    const sandbox = await provider.create(
      { ...ref, task, env, expiresAt, consent: consentOf(lease.data.pool) },
      AbortSignal.any([context.signal, expiry.signal]),
    );
    clock.stop();
    // Once, or a retry would undo what a step's setup.sh did to these files.
    if (environment.copiesFiles && !existsSync(lease.path(`copied-${role}`))) {
      await sandbox.upload(environment.dir, sandbox.paths.workdir);
      writeOnce(lease.path(`copied-${role}`), '');
    }
    await setUp(sandbox, context, task, verifier === undefined);
    context.assertCurrent();
    writeOnce(readyFile, '');
    return sandbox;
  } catch (error) {
    // Cleanup may have run in another process while this one was creating.
    if (lease.isClosed) await provider.destroy(ref);
    if (!expiry.signal.aborted) throw error;
    throw new TrialError(
      'sandbox',
      `The sandbox was not ready after ${timeouts.build_sec} s. Raise environment.build_timeout_sec, or build the image first.`,
    );
  } finally {
    clock.stop();
  }
}
