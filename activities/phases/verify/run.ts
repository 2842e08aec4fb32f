/** One run of the verifier on the work in a sandbox: there, or in the verifier's own. */
import { setTimeout as sleep } from 'node:timers/promises';
import type { Deadlines } from '../../../core/deadlines';
import { TrialError } from '../../../core/errors';
import { SandboxBrokenError, type Sandbox } from '../../sandbox/sandbox';
import { asVerifierTask, type Task } from '../../task/task';
import { collectArtifacts, hasArtifacts, type Manifest } from '../../workspace/artifacts/collect';
import { restoreArtifacts } from '../../workspace/artifacts/restore';
import type { PhaseContext } from '../context';
import { examine, type Examined } from '../evidence';
import { provision } from '../provision';
import { isLikeAgents, makeWayFor, taskIn } from '../sandboxes';
import { brokenBy, withoutReadings, type Observed, type RunFindings } from './findings';
import { retriedInNewSandbox, trySuffix } from './retry';
import { OutOfRoom } from './room';
import { runVerifier } from './verifier';

export interface Work {
  /** The sandbox that holds it. */
  role: string;
  /** Names the verifier's folder in the store. */
  name: string;
  limits: Deadlines;
  /** Counts the runs on this work, from 0. */
  round: number;
  /** When the run before ended. */
  since: number;
}

/** Whether the sandbox `role` is that of the work in `workRole`, or one of its verifier's. */
export const belongsTo = (workRole: string, role: string): boolean =>
  role === workRole || role.startsWith(`${workRole}step`);

/** How long a run waits for its host to recover, for the sake of the next. */
const RECOVERY = { waitMs: 30_000, lookMs: 250 };

/** Adds to what `work` observes in a sandbox what was seen from outside it. */
export async function witnessed(
  sandbox: Sandbox,
  trial: Examined,
  { since, signal, startedAt }: { since: number; signal: AbortSignal; startedAt: number },
  work: () => Promise<Observed>,
): Promise<RunFindings> {
  const observed = await work().catch((error: unknown) => {
    if (error instanceof OutOfRoom) return outOfRoom(error);
    if (!(error instanceof SandboxBrokenError)) throw error;
    return brokenBy(error);
  });
  const outside = await examine(sandbox, trial, {
    since: startedAt,
    shortSince: since,
    ownLimit: observed.ownLimit,
  });
  const giveUpAt =
    outside.host.length > 0 && outside.ownLimit === undefined ? Date.now() + RECOVERY.waitMs : 0;
  while (Date.now() < giveUpAt && !signal.aborted && sandbox.hostTroubles(Date.now()).length > 0)
    await sleep(RECOVERY.lookMs);
  return { version: 1, ...observed, ...outside, endedAt: Date.now() + 1 };
}

export const outOfRoom = ({ hadMs }: OutOfRoom): Observed =>
  withoutReadings('deadline', `The trial's deadline came during the phase "verify".`, hadMs);

class Verifying {
  private readonly task: Task;
  private readonly folder: string;
  /** Whether nothing needs the work's sandbox after this. */
  private readonly isLast: boolean;

  constructor(
    private readonly context: PhaseContext,
    private readonly work: Work,
  ) {
    this.task = taskIn(context, work.role);
    const { step, plan } = this.task;
    this.folder = step ? `steps/${step.name}/${work.name}` : work.name;
    this.isLast = context.taskStep + 1 >= (plan?.steps.length ?? 1);
  }

  async run(): Promise<RunFindings> {
    const { context, task, folder } = this;
    const separate = asVerifierTask(task);
    if (!separate) {
      const sandbox = await this.open();
      return this.witnessed(sandbox, async () => {
        if (hasArtifacts(task)) await this.collect(false);
        return runVerifier(context, sandbox, task, folder, isLikeAgents(context, this.work.role));
      });
    }
    const startedAt = Date.now();
    let manifest: Manifest;
    try {
      manifest = await this.collect(this.isLast);
    } catch (error) {
      if (!(error instanceof SandboxBrokenError)) throw error;
      return this.witnessed(await this.open(), () => Promise.reject(error), startedAt);
    }
    return this.apart(separate, manifest).catch(retriedInNewSandbox(context));
  }

  private witnessed(
    sandbox: Sandbox,
    work: () => Promise<Observed>,
    startedAt = Date.now(),
  ): Promise<RunFindings> {
    return witnessed(
      sandbox,
      { task: this.task, context: this.context },
      { since: this.work.since, signal: this.context.signal, startedAt },
      work,
    );
  }

  private open(): Promise<Sandbox> {
    const { provider, trialId } = this.context;
    return provider.open({ trialId, role: this.work.role });
  }

  private collect(stopsMain: boolean): Promise<Manifest> {
    const { context, task, work } = this;
    return collectArtifacts({
      store: context.store,
      context,
      task,
      open: () => this.open(),
      role: work.role,
      folder: `${this.folder}/artifacts`,
      stopsMain,
    });
  }

  /** The verifier's sandbox gets the artifacts and nothing else. It takes the place of the work's, unless a later step needs that. */
  private async apart(task: Task, manifest: Manifest): Promise<RunFindings> {
    const { context, work } = this;
    const role = `${work.role}step${context.taskStep}${trySuffix(context, work.round)}`;
    await makeWayFor(context, role, (other) => other === work.role && !this.isLast);
    const sandbox = await provision(context, role, work.limits, { verifier: task });
    const script = `${sandbox.paths.tests}/test.sh`;
    if (task.verifier.uploads.length === 0 && !(await sandbox.readFile(script, 1)))
      throw new TrialError(
        'task',
        `The verifier's own image must hold ${script}, and does not. In tests/Dockerfile, add: COPY . /tests/`,
      );
    return this.witnessed(sandbox, async () => {
      const lost = manifest.artifacts.find(({ error }) => error !== undefined);
      if (lost)
        throw new SandboxBrokenError(
          `the artifact ${lost.source} cannot be collected: ${lost.error ?? ''}`,
          false,
        );
      await restoreArtifacts(context.store, context, sandbox, manifest, task.verifier.user);
      return runVerifier(context, sandbox, task, this.folder, false);
    });
  }
}

/** Collects the task's artifacts and runs its verifier. Their output goes to the trial's store. */
export const runOnce = (context: PhaseContext, work: Work): Promise<RunFindings> =>
  new Verifying(context, work).run();
