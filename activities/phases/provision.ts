import type { Deadlines } from '../../core/deadlines';
import { digestOf } from '../../core/digest';
import { TrialError } from '../../core/errors';
import { WorkClock } from '../../system/work-clock';
import { mountsOf } from '../programs/mounts';
import { ensureNode } from '../programs/node';
import { awaitHealth } from '../sandbox/housekeeping/healthcheck';
import type { Caller } from '../sandbox/housekeeping/housekeep';
import { BuildError, type Sandbox, type Wait } from '../sandbox/sandbox';
import { consentOf, resolveEnv } from '../task/host-env';
import { loadTaskSteps, type Task } from '../task/task';
import { hasArtifacts } from '../workspace/artifacts/collect';
import { assertHasTar } from '../workspace/artifacts/restore';
import { pruneGitFuture } from '../workspace/prune-future';
import type { PhaseContext } from './context';
import { prepareStep } from './prepare-step';
import { isLikeAgents, MAIN, SPARE, taskIn } from './sandboxes';
import { keepImageTests } from './verify/image-tests';

/** What it takes to make a sandbox. Without `markers` there is no later attempt, and no verifier. */
export type Provisioning = Caller &
  Pick<PhaseContext, 'trialId' | 'task_dir' | 'taskStep' | 'spec' | 'timeouts' | 'pool' | 'program'> &
  Pick<PhaseContext, 'provider' | 'isClosed' | 'reportWait'> &
  Partial<Pick<PhaseContext, 'markers'>>;

/** What comes between a sandbox's start and its agent's. `forWork` is false in a verifier's own sandbox. */
async function setUp(
  sandbox: Sandbox,
  context: Provisioning,
  task: Task,
  role: string,
  forWork: boolean,
): Promise<void> {
  const { healthcheck } = task.environment;
  const label = 'environment.healthcheck';
  const unhealthy = healthcheck && (await awaitHealth(sandbox, context, healthcheck, { label }));
  if (unhealthy !== undefined) throw new TrialError('sandbox', unhealthy);
  if ((task.plan ? loadTaskSteps(task.dir) : [task]).some(hasArtifacts)) await assertHasTar(sandbox, context);
  const unready = forWork ? await prepareStep(sandbox, context, task) : undefined;
  if (unready !== undefined) throw new TrialError('task', unready);
  const { markers } = context;
  if (markers && forWork && isLikeAgents(context, role) && context.spec.verify === 'task')
    await keepImageTests(sandbox, { ...context, markers });
  // In a verifier's sandbox too, where the code under test could read it.
  if (context.spec.guards.prune_git_future) await pruneGitFuture(sandbox, context);
}

class NoRoomError extends TrialError {}

/**
 * Makes a sandbox for the trial's task, or for its separate `verifier`. It adopts the one that an earlier attempt made.
 * A wait for room of over `patienceMs` ends with a NoRoomError.
 */
export async function provision(
  context: Provisioning,
  role: string,
  limits: Pick<Deadlines, 'deadline_at' | 'cleanup_ms'>,
  {
    verifier,
    patienceMs,
    onImage,
  }: { verifier?: Task; patienceMs?: number | undefined; onImage?: () => void } = {},
): Promise<Sandbox> {
  const task = verifier ?? taskIn(context, role);
  const { environment } = task;
  const { timeouts, provider, markers } = context;
  const ref = { trialId: context.trialId, role };
  const [ready, copied] = [markers?.sandboxReady(role), markers?.filesCopied(role)];
  // If it has gone since, that is a loss to report and not a reason to make another.
  if (ready?.isSet) return provider.open(ref);

  let [isQueued, setback] = [false, ''];
  const onWait = (wait: Wait | undefined): void => {
    isQueued = wait?.isForRoom ?? false;
    if (wait) setback = ` It last waited for this: ${wait.why}`;
    context.reportWait(wait);
  };
  const [clock, queue] = [new WorkClock(() => isQueued), new WorkClock(() => !isQueued)];
  const overdue = queue.signalAfter(patienceMs ?? Infinity);
  const expiry = clock.signalAfter(1000 * timeouts.build_sec);
  try {
    const env = resolveEnv(environment.env, context.pool.allow_env);
    const expiresAt = limits.deadline_at + limits.cleanup_ms;
    const program = role === MAIN ? context.program : undefined;
    if (program) await ensureNode(program.node, context.signal);
    const sandbox = await provider.create(
      {
        ...ref,
        task,
        env,
        expiresAt,
        onWait,
        onImage,
        isUrgent: role !== MAIN,
        yields: role.startsWith(SPARE),
        mounts: program && mountsOf(program),
        consent: consentOf(context.pool),
      },
      AbortSignal.any([context.signal, expiry, overdue]),
    );
    clock.stop();
    queue.stop();
    // Once, or a retry would undo what a step's setup.sh did to these files.
    if (environment.copiesFiles && !copied?.isSet) {
      await sandbox.upload(environment.dir, sandbox.paths.workdir);
      copied?.set();
    }
    await setUp(sandbox, context, task, role, verifier === undefined);
    context.assertCurrent();
    ready?.set();
    return sandbox;
  } catch (error) {
    // Cleanup may have run in another process while this one was creating.
    if (context.isClosed()) await provider.destroy(ref);
    if (overdue.aborted)
      throw new NoRoomError('sandbox', `The cluster had no room for its sandbox.${setback}`);
    if (!expiry.aborted) throw error;
    throw new TrialError(
      'sandbox',
      `The sandbox was not ready after ${timeouts.build_sec} s. Raise environment.build_timeout_sec, or build the image first.${setback}`,
    );
  } finally {
    clock.stop();
    queue.stop();
  }
}

/** Makes the agents' sandboxes of one host. */
export class Provisioner {
  /** The latest broken build of each task. */
  private readonly failures = new Map<string, { at: number; error: TrialError }>();

  /**
   * Trials that were queued before a build failed share its failure. One that is submitted later tries again.
   * With `mayRequeue`, a long wait for room ends with no sandbox, since one that came now would carry an old deadline.
   */
  async provisionMain(
    context: PhaseContext,
    limits: Deadlines,
    mayRequeue: boolean,
    onImage: () => void,
  ): Promise<'no_room' | undefined> {
    const { task_dir, pool, spec, queued_at = Infinity, markers } = context;
    const key = digestOf([task_dir, pool, spec.guards]);
    const known = this.failures.get(key);
    if (known && queued_at < known.at && !markers.sandboxReady(MAIN).isSet) throw known.error;
    try {
      const patienceMs = mayRequeue ? limits.host_grace_ms : undefined;
      await provision(context, MAIN, limits, { patienceMs, onImage });
    } catch (error) {
      if (error instanceof BuildError) this.failures.set(key, { at: Date.now(), error });
      if (!(error instanceof NoRoomError)) throw error;
      context.assertCurrent();
      await context.provider.destroy({ trialId: context.trialId, role: MAIN });
      return 'no_room';
    }
    this.failures.delete(key);
    return undefined;
  }
}
