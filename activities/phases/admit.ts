import { activityInfo, ApplicationFailure } from '@temporalio/activity';
import { randomBytes } from 'node:crypto';
import { timeoutsUnder, underConfig } from '../../core/agent-config';
import { heartbeatTimeoutMs, MAX_SECONDS, withOverrides, type TaskTimeouts } from '../../core/deadlines';
import { InputError } from '../../core/errors';
import { hostQueue } from '../../core/names';
import type { TrialIdentity } from '../../core/outcome';
import type { Program } from '../../core/program';
import type { Place, Pool } from '../../core/pool';
import type { Origin, PinnedTask } from '../../core/origin';
import type { TrialSpec } from '../../core/request';
import type { StepPlan } from '../../core/task-steps';
import { withInputs } from '../../store/inputs';
import type { Store } from '../../store/store';
import { nodeDir } from '../programs/node';
import type { Shelf } from '../programs/shelf';
import { assertRunnable } from '../sandbox/runnable';
import type { SandboxProvider } from '../sandbox/sandbox';
import type { Leases } from '../state/leases';
import { inTermsOfSource, type TaskCache } from '../task/cache';
import { consentOf, resolveEnv } from '../task/host-env';
import type { TaskPins } from '../task/pin';
import { asVerifierTask, loadTask, type Task } from '../task/task';
import { checkSelection } from '../tools/registry';
import type { ImageNotes } from './image-notes';

export interface Admission {
  trial: TrialIdentity;
  spec: TrialSpec;
  origin: Origin;
  /** How often the trial has moved, if it has. */
  stay?: number | undefined;
  /** It has a slot elsewhere, and wants this one only for the image. */
  isReferred?: boolean;
}

export interface Slot {
  host: string;
  /** Where the trial's other phases run. */
  queue: string;
  lease: string;
  attempt: number;
  heartbeat_timeout_ms: number;
  task: TaskTimeouts;
  plan?: StepPlan;
  task_sha256?: string;
  /** Set if this host lacks the image, and that one seems to have it and a free slot. */
  better_host?: string | undefined;
}

/** The host that admits. */
export interface Admitter {
  id: string;
  /** Tells this Temporal server and namespace from others that the data directory has been used with. */
  temporal: string;
  tasksDir: string | undefined;
  store: Store;
  pins: TaskPins;
  taskCache: TaskCache;
  leases: Leases;
  shelf: Shelf;
  imageNotes: ImageNotes;
  /** Hears how long each trial had waited for its slot. */
  admitted(seconds: number): void;
  provider(place: Place): SandboxProvider;
}

async function runnableTask(
  host: Admitter,
  pool: Pool,
  { spec: asked, origin }: Admission,
): Promise<{ spec: TrialSpec; task: Task; pinned: PinnedTask; program: Program | undefined }> {
  const spec = underConfig(asked, pool.agent_config);
  let [pinned, copy] = [origin.pinned, ''];
  try {
    pinned ??= await (pool.batch && origin.task_dir !== undefined
      ? host.pins.pin(origin.task_dir)
      : host.pins.find(host.tasksDir, spec.task));
    const task = loadTask((copy = await host.taskCache.fetch(pinned.sha256)));
    assertRunnable(task, await withInputs(host.store, spec, origin.inputs), {
      sandbox: pool.sandbox,
      provider: host.provider(pool),
      allowEnv: pool.allow_env,
    });
    checkSelection(spec, task.environment.mcpServers.length > 0 ? undefined : pool);
    return { spec, task, pinned, program: host.shelf.programFor(spec.agent) };
  } catch (error) {
    if (!(error instanceof InputError)) throw error;
    throw ApplicationFailure.nonRetryable(
      copy ? inTermsOfSource(error.message, copy, pinned) : error.message,
      'task',
    );
  }
}

/** Builds or pulls the images of a trial that is still queued, if this host would admit it. */
export async function fetchImages(
  host: Admitter,
  pool: Pool,
  admission: Admission,
  signal: AbortSignal,
): Promise<void> {
  const { task, pinned } = await runnableTask(host, pool, admission);
  const { build_sec } = withOverrides(task.timeouts, admission.origin.task_timeouts);
  const fetch = async (each: Task): Promise<unknown> =>
    host
      .provider(pool)
      .fetchImages?.(
        { task: each, env: resolveEnv(each.environment.env, pool.allow_env), consent: consentOf(pool) },
        AbortSignal.any([signal, AbortSignal.timeout(Math.ceil(1000 * Math.min(build_sec, MAX_SECONDS)))]),
      );
  await fetch(task);
  host.imageNotes.noteHeld(pinned);
  const verifier = asVerifierTask(task);
  if (verifier) await fetch(verifier);
}

/** `closedBecause` says why the host admits nothing at present. A poll that was sent before it closed can still bring a trial. */
export async function acquireSlot(
  host: Admitter,
  pool: Pool,
  admission: Admission,
  closedBecause: () => string | undefined,
): Promise<Slot> {
  const { attempt, workflowExecution } = activityInfo();
  const backInLine = (why: string): ApplicationFailure =>
    ApplicationFailure.create({
      type: 'HostBusy',
      message: `Host ${host.id} ${why}`,
      nextRetryDelay: 10 + Math.round(90 * Math.random()),
      category: 'BENIGN',
    });
  const assertOpen = (): void => {
    const why = closedBecause();
    if (why !== undefined) throw backInLine(why);
  };
  assertOpen();

  const { spec, task, pinned, program } = await runnableTask(host, pool, admission);
  const lacksImage = async (): Promise<boolean> => (await host.provider(pool).lacksImage?.(task)) ?? false;
  const { isReferred, stay } = admission;
  if (isReferred && (await lacksImage())) throw backInLine('no longer has the image');
  const better_host =
    isReferred || stay ? undefined : await host.imageNotes.hostToPrefer(pool.task_queue, pinned, lacksImage);
  // Fetching may have taken a while.
  assertOpen();
  const own = withOverrides(task.timeouts, admission.origin.task_timeouts);
  const timeouts = spec.agent.name === 'bash' ? timeoutsUnder(pool.agent_config, own) : own;
  const lease = host.leases.take({
    version: 1,
    trial: admission.trial,
    run_id: workflowExecution?.runId ?? '',
    attempt,
    stay,
    admitted_at: Date.now(),
    temporal: host.temporal,
    spec,
    inputs: admission.origin.inputs,
    task_dir: task.dir,
    pinned,
    timeouts,
    // The local sandbox's login shell would be the operator's own, secrets included.
    login_shell: spec.agent.login_shell !== false && pool.sandbox !== 'local',
    queued_at: admission.origin.deadline_from ?? Date.parse(admission.trial.submitted_at),
    program: program && { ...program, node: nodeDir(host.shelf) },
    pool,
    secret: randomBytes(16).toString('hex'),
  });
  if (!lease) throw backInLine('has no slot for this trial');
  if (!stay && !isReferred) host.admitted((Date.now() - Date.parse(admission.trial.submitted_at)) / 1000);
  return {
    host: host.id,
    queue: hostQueue(pool.task_queue, host.id),
    lease: lease.name,
    attempt,
    heartbeat_timeout_ms: heartbeatTimeoutMs(host.leases.capacity),
    task: lease.data.timeouts,
    plan: task.plan,
    task_sha256: pinned.sha256,
    better_host,
  };
}
