/** From a sandbox with the policy's work to a verdict, in that sandbox or in the verifier's own. */
import type { Deadlines } from '../../core/deadlines';
import { TrialError } from '../../core/errors';
import { zeroVerdict, type Verdict } from '../../core/outcome';
import { collectArtifacts, hasArtifacts, type Manifest } from '../artifacts/collect';
import { restoreArtifacts } from '../artifacts/restore';
import type { Host } from '../host';
import { destroyAllBut, provision, taskIn } from '../provision';
import { SandboxBrokenError, type Sandbox } from '../sandbox/sandbox';
import type { StepContext } from '../steps';
import { asVerifierTask, type Task } from '../task/task';
import { retriedInNewSandbox } from './retry';
import { runVerifier } from './verifier';

export interface Work {
  /** The sandbox that holds it. */
  role: string;
  /** Names the verifier's folder in the store. */
  name: string;
  limits: Deadlines;
}

/** Whether the sandbox `role` is that of the work in `workRole`, or one of its verifier's. */
export const belongsTo = (workRole: string, role: string): boolean =>
  role === workRole || role.startsWith(`${workRole}step`);

function zeroIfBroken(error: unknown): Verdict {
  if (!(error instanceof SandboxBrokenError)) throw error;
  return zeroVerdict(`the sandbox broke: ${error.detail}`, { broken: error.detail });
}

class Judge {
  private readonly task: Task;
  private readonly folder: string;
  /** Whether nothing needs the work's sandbox after this. */
  private readonly isLast: boolean;

  constructor(
    private readonly host: Host,
    private readonly context: StepContext,
    private readonly work: Work,
  ) {
    this.task = taskIn(context.lease, work.role);
    const { step, plan } = this.task;
    this.folder = step ? `steps/${step.name}/${work.name}` : work.name;
    this.isLast = context.lease.taskStep + 1 >= (plan?.steps.length ?? 1);
  }

  async run(): Promise<Verdict> {
    const { host, context, task, folder } = this;
    const separate = asVerifierTask(task);
    let manifest: Manifest | undefined;
    try {
      manifest = hasArtifacts(task) ? await this.collect(separate !== undefined && this.isLast) : undefined;
      if (!separate || !manifest) return await runVerifier(host, context, await this.open(), task, folder);
    } catch (error) {
      return zeroIfBroken(error);
    }
    const lost = manifest.artifacts.find(({ error }) => error !== undefined);
    if (!lost) return this.apart(separate, manifest).catch(retriedInNewSandbox(context));
    const why = `the artifact ${lost.source} cannot be collected: ${lost.error ?? ''}`;
    return zeroVerdict(why, { broken: why });
  }

  private open(): Promise<Sandbox> {
    const { lease } = this.context;
    return this.host.provider(lease.data.pool.sandbox).open({ trialId: lease.id, role: this.work.role });
  }

  private collect(stopsMain: boolean): Promise<Manifest> {
    const { host, context, task, work } = this;
    return collectArtifacts({
      store: host.store,
      context,
      task,
      open: () => this.open(),
      key: context.lease.scoped(work.role),
      folder: `${this.folder}/artifacts`,
      stopsMain,
    });
  }

  /** The verifier's sandbox gets the artifacts and nothing else. It takes the place of the work's, unless a later step needs that. */
  private async apart(task: Task, manifest: Manifest): Promise<Verdict> {
    const { host, context, work } = this;
    const { lease, faults } = context;
    // A retry after a crash finds the same sandbox again. A retry after a fault gets a new one.
    const role = `${work.role}step${lease.taskStep}try${faults}`;
    await destroyAllBut(host, context, (other) => other === role || (other === work.role && !this.isLast));
    const sandbox = await provision(host, context, role, work.limits, task);
    const script = `${sandbox.paths.tests}/test.sh`;
    if (task.verifier.uploads.length === 0 && !(await sandbox.readFile(script, 1)))
      throw new TrialError(
        'task',
        `The verifier's own image must hold ${script}, and does not. In tests/Dockerfile, add: COPY . /tests/`,
      );
    await restoreArtifacts(host.store, context, sandbox, manifest, task.verifier.user);
    return runVerifier(host, context, sandbox, task, this.folder).catch(zeroIfBroken);
  }
}

/** Collects the task's artifacts and runs its verifier. Their output goes to the trial's store. */
export const judge = (host: Host, context: StepContext, work: Work): Promise<Verdict> =>
  new Judge(host, context, work).run();
