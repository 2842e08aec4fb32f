/** A canary repeats in a new sandbox, on the task's own solution, what has just failed on the policy's work. */
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import type { Canary } from '../../core/blame';
import type { Deadlines } from '../../core/deadlines';
import { digestOf } from '../../core/digest';
import { TrialError } from '../../core/errors';
import { untilAborted } from '../../system/shared-work';
import { installSolution } from '../agent/oracle';
import { enterNetwork } from '../sandbox/housekeeping/network';
import { resolveEnv } from '../task/host-env';
import type { Task } from '../task/task';
import type { PhaseContext } from './context';
import { prepareStep } from './prepare-step';
import { provision } from './provision';
import { atStep, CANARY, makeWayFor, taskIn } from './sandboxes';
import { canarySchema } from './verify/findings';
import { trySuffix } from './verify/retry';
import type { Room } from './verify/room';
import { runOnce } from './verify/run';

/** What the canary is to show, in a sandbox that has come as far as the trial's task step. */
export interface Experiment {
  /** Trials that want the same, on the same task, may share it. */
  subject: 'set-up' | 'verifier';
  /** Tells it from the trial's other canaries. */
  name: string;
  limits: Deadlines;
}

const REMOVING_MS = 10_000;

function hasSolution({ solution }: Task, allowEnv: string[]): boolean {
  try {
    resolveEnv(solution.env, allowEnv);
    return existsSync(join(solution.dir, 'solve.sh'));
  } catch {
    return false;
  }
}

async function play(context: PhaseContext, role: string, { subject, limits }: Experiment): Promise<Canary> {
  const { taskStep: last, pool, signal } = context;
  const at = (taskStep: number): PhaseContext => atStep(context, role, taskStep);
  let on = 'the untouched task';
  try {
    // If every trial of a full cluster wants one, none comes. Left to the deadline, that would score them all 0.
    const patienceMs = Math.min(limits.host_grace_ms, (context.deadlineAt - Date.now()) / 2);
    const sandbox = await provision(at(0), role, limits, { patienceMs });
    for (let taskStep = 0; taskStep <= last; taskStep++) {
      const [step, task] = [at(taskStep), taskIn(at(taskStep), role)];
      const why = taskStep > 0 ? await prepareStep(sandbox, step, task) : undefined;
      if (why !== undefined) return { outcome: 'failed', on, why };
      if (taskStep === last && subject === 'set-up') return { outcome: 'reported', on, files: [], tookMs: 0 };
      if (!hasSolution(task, pool.allow_env)) continue;
      on = "the task's solution";
      await enterNetwork(sandbox, step, task.environment, task.agent.network);
      const command = await installSolution(sandbox, step, task, pool.allow_env);
      const timeoutMs = Math.max(limits.agent_ms, 1000 * (context.timeouts.agent_sec ?? 0));
      await sandbox.run({
        ...command,
        id: step.commandId('solve'),
        user: task.agent.user,
        timeoutMs,
        signal,
      });
    }
    const { ended, readings, tookMs, why } = await runOnce(at(last), {
      role,
      name: CANARY,
      limits,
      round: 0,
      since: 0,
    });
    signal.throwIfAborted();
    const files = readings.flatMap(({ file, reward }) => (reward === undefined ? [] : file));
    return ended === 'exited' && files.length > 0
      ? { outcome: 'reported', on, files, tookMs }
      : { outcome: 'failed', on, why };
  } catch (error) {
    if (error instanceof TrialError && !signal.aborted) return { outcome: 'failed', on, why: error.message };
    throw error;
  }
}

/** A host's canaries. Siblings share one that is under way, never an old one: an outage may have begun or ended since. */
export class Canaries {
  /** Null if the trial that it belongs to gave up on it. */
  private readonly underWay = new Map<string, Promise<Canary | null>>();

  /** Ends with `no_room` when the room closes. */
  async run(context: PhaseContext, room: Room, experiment: Experiment): Promise<Canary> {
    const { signal } = room;
    const { canary } = await context.markers
      .finding(`${CANARY}-${experiment.name}`)(canarySchema, async () => ({
        version: 1 as const,
        canary: await this.share({ ...context, signal }, experiment),
      }))
      .catch((error: unknown) => {
        context.signal.throwIfAborted();
        if (signal.aborted) return { canary: { outcome: 'no_room' as const } };
        throw error;
      });
    return canary;
  }

  private async share(context: PhaseContext, experiment: Experiment): Promise<Canary> {
    const { task_dir, taskStep, timeouts, pool, spec, signal } = context;
    const key = digestOf([experiment.subject, task_dir, taskStep, timeouts, pool, spec.verify, spec.guards]);
    for (let sibling; (sibling = this.underWay.get(key));) {
      const canary = await untilAborted(sibling, signal);
      if (canary) return canary;
    }
    signal.throwIfAborted();
    const role = `${CANARY}${experiment.name.replaceAll('-', '')}at${taskStep}${trySuffix(context, 0)}`;
    const own = play(context, role, experiment).finally(() => this.underWay.delete(key));
    this.underWay.set(
      key,
      own.catch(() => null),
    );
    try {
      return await own;
    } finally {
      // With no time left, the trial's cleanup sees to them.
      if (context.deadlineAt - Date.now() > REMOVING_MS) await makeWayFor(context, CANARY);
    }
  }
}
