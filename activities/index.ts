/** The activities, by the task queue that serves them. Workflows import only their types. */
import { activityInfo, ApplicationFailure, Context } from '@temporalio/activity';
import { overviewOf } from '../core/checkpoints';
import type { Credited } from '../core/credit/arrays';
import type { Deadlines } from '../core/deadlines';
import type { ErrorKind } from '../core/errors';
import { parseGroupId, parseGroupRequest, type GroupResult, type GroupSpec } from '../core/group';
import type { Departure, Resumption } from '../core/moves';
import type { AgentEnd, StepFindings, Summary, Verdict } from '../core/outcome';
import type { Pool } from '../core/pool';
import type { Origin, PinnedTask } from '../core/origin';
import { parseTrialRequest } from '../core/request-checks';
import { parseTrialId, type TrialSpec } from '../core/request';
import type { Checkpoints, TrialResult } from '../core/result';
import { DamagedError, nullIfDamaged } from '../core/stored';
import { moveLine, readLine } from '../store/checkpoints';
import type { Pauses } from '../store/pauses';
import { writeGroup, writeResult } from '../store/store';
import { cancelLabelled } from '../temporal/visibility';
import type { Doorway } from './agent/external';
import { acquireSlot, type Admission, type Admitter, type Slot } from './phases/admit';
import { beginLaterStep, type Unready } from './phases/begin-step';
import type { Canaries } from './phases/canary';
import { checkRequest, type CheckedRequest, type Checker } from './phases/check';
import type { CheckpointServices } from './phases/checkpoints';
import type { PhaseContext } from './phases/context';
import { beginFirstTurn, type Sampling } from './phases/first-turn';
import type { GroupLine } from './phases/group-line';
import { heartbeating } from './phases/heartbeat';
import type { Provisioner } from './phases/provision';
import { archiveLine, destroyOrGiveUp, releaseSlot, type Releaser } from './phases/release';
import { restore, type Restored } from './phases/restore';
import { runAgent } from './phases/run-agent';
import type { Phase } from './phases/runner';
import { exportPatches, type Exported, type Unavailable } from './phases/snapshot';
import type { Judging, Upcoming } from './phases/verify/fresh';
import type { Lender } from './phases/verify/spare';
import { verify } from './phases/verify/verify';
import { awaitCalls, shareTrajectory } from './phases/watch';
import type { TokenizerPlaces } from './policy/tokens/load';

/** What the activities of one worker process are wired to. No code below this file sees the whole of it. */
export interface Host extends Admitter, Releaser, Checker, CheckpointServices {
  tokenizers: TokenizerPlaces;
  doorway: Doorway;
  provisioner: Provisioner;
  canaries: Canaries;
  groups: GroupLine;
  pauses(taskQueue: string): Pauses;
  /** Whether no trial is waiting for this host's free slots. */
  isIdle(taskQueue: string): boolean;
  /** Hears of each result that this process has recorded. */
  recorded(result: TrialResult): void;
}

/** Any worker runs these. */
export interface SharedActivities {
  checkRequest(id: string, request: unknown, origin: Origin): Promise<CheckedRequest>;
  planMove(
    id: string,
    departure: Departure,
    terms: Pick<TrialSpec, 'checkpoints' | 'verify'>,
  ): Promise<Resumption | { refused: string }>;
  listCheckpoints(id: string): Promise<Checkpoints | undefined>;
  archiveLine(id: string, spec: TrialSpec): Promise<Summary | undefined>;
  recordResult(result: TrialResult): Promise<void>;
  checkGroupRequest(id: string, request: unknown, origin: Origin): Promise<CheckedRequest<GroupSpec>>;
  recordGroup(result: GroupResult): Promise<void>;
  cancelLabelled(labels: Record<string, string>): Promise<number>;
}

/** Only a host with a free slot polls for this. */
export interface SlotActivities {
  acquireSlot(admission: Admission): Promise<Slot>;
}

/** One host runs these: but for the first, the one that holds the trial's lease. */
export interface HostActivities {
  pinTask(name: string): Promise<PinnedTask | undefined>;
  shareTrajectory(id: string, key: string): Promise<boolean>;
  awaitCalls(labels: Record<string, string>, ms: number): Promise<number>;
  /** Only a workflow that counts its `round` can be told `no_room`. It then asks again, with a later deadline. */
  createSandbox(lease: string, limits: Deadlines, round?: number): Promise<'no_room' | undefined>;
  restoreCheckpoint(lease: string, limits: Deadlines, withSandbox: boolean): Promise<Restored>;
  /** A workflow of the first release gives this and `snapshot` no limits. */
  beginStep(lease: string, taskStep: number, limits?: Deadlines): Promise<Unready | null>;
  /** Checkpoints hold what the `earlierSteps` came to. */
  runAgent(
    lease: string,
    limits: Deadlines,
    taskStep: number,
    earlierSteps?: StepFindings[],
  ): Promise<AgentEnd>;
  snapshot(lease: string, taskStep: number, limits?: Deadlines): Promise<Exported | Unavailable>;
  verify(lease: string, limits: Deadlines, taskStep: number, upcoming?: Upcoming[]): Promise<Verdict>;
  verifyFresh(lease: string, judging: Judging): Promise<Verdict>;
  destroySandboxes(lease: string): Promise<{ attempt: number; turns?: number }>;
  /** Frees the slot of a trial that moves. Its next host stores the trajectory. */
  vacateSlot(lease: string): Promise<void>;
  releaseSlot(lease: string, id: string, credited?: Credited): Promise<Summary & { attempt: number }>;
}

export function sharedActivities(host: Host): SharedActivities {
  const checking =
    <Spec extends TrialSpec>(
      parseId: (id: string) => string,
      parse: (request: unknown, origin: Origin) => Spec,
    ) =>
    (id: string, request: unknown, origin: Origin): Promise<CheckedRequest<Spec>> =>
      checkRequest(host, id, origin, request, (whole, filled) => {
        parseId(id);
        return parse(whole, filled);
      });
  const checkTrial = checking(parseTrialId, parseTrialRequest);
  const checkGroup = checking(parseGroupId, parseGroupRequest);

  return {
    checkRequest: (id, request, origin) => heartbeating(() => checkTrial(id, request, origin)),
    checkGroupRequest: (id, request, origin) =>
      heartbeating(() => host.groups.inTurn(id, () => checkGroup(id, request, origin))),
    planMove: (id, departure, terms) => heartbeating(() => moveLine(host.store, id, departure, terms)),
    listCheckpoints: (id) =>
      heartbeating(async () => {
        const line = await readLine(host.store, id).catch(nullIfDamaged);
        return line ? overviewOf(line) : undefined;
      }),
    archiveLine: (id, spec) =>
      heartbeating(async () => (await archiveLine(host.store, id, spec).catch(nullIfDamaged)) ?? undefined),
    recordResult: (result) =>
      heartbeating(async () => {
        if (await writeResult(host.store, result)) host.recorded(result);
      }),
    recordGroup: (result) => heartbeating(() => writeGroup(host.store, result)),
    cancelLabelled: (labels) =>
      heartbeating(async () => {
        const { client, info } = Context.current();
        return (await cancelLabelled(client, host.store, info.taskQueue, labels)).length;
      }),
  };
}

export function slotActivities(
  host: Host,
  pool: Pool,
  closedBecause: () => string | undefined,
): SlotActivities {
  return {
    acquireSlot: (admission) => heartbeating(() => acquireSlot(host, pool, admission, closedBecause)),
  };
}

/** Without its records a host has lost the trial. Its reaper cleans up once the workflow has closed. */
async function unlessDamaged<T>(work: () => Promise<T>): Promise<T> {
  try {
    return await work();
  } catch (error) {
    throw error instanceof DamagedError ? ApplicationFailure.nonRetryable(error.message, 'host_lost') : error;
  }
}

export function hostActivities(host: Host): HostActivities {
  const run = <T>(
    leaseName: string,
    taskStep: number,
    name: string,
    kind: ErrorKind,
    limits: Deadlines | undefined,
    work: Phase<T>['work'],
  ): Promise<T> =>
    unlessDamaged(() => {
      const lease = host.leases.get(leaseName)?.at(taskStep);
      if (!lease)
        throw ApplicationFailure.nonRetryable(
          `Host ${host.id} no longer holds this trial's slot.`,
          'host_lost',
        );
      return host.phases.run(lease, {
        name: lease.scoped(name),
        kind,
        deadlineAt: limits?.deadline_at ?? Infinity,
        work,
      });
    });
  const samplingFor = ({ pool }: PhaseContext): Sampling => ({
    pauses: host.pauses(pool.task_queue),
    tokenizers: host.tokenizers,
  });
  const verifying = (lease: string, { pool }: PhaseContext): { canaries: Canaries; lend: Lender } => ({
    canaries: host.canaries,
    lend: (purpose) => (host.isIdle(pool.task_queue) ? host.leases.lend(lease, purpose) : undefined),
  });
  const cleanUp = <T>(work: (attempt: number) => Promise<T>): Promise<T & { attempt: number }> =>
    unlessDamaged(async () => {
      const { attempt } = activityInfo();
      return { ...(await heartbeating(() => work(attempt))), attempt };
    });
  return {
    pinTask: (name) => heartbeating(() => host.pins.pinNamed(host.tasksDir, name)),
    shareTrajectory: (id, key) => shareTrajectory(host, id, key),
    awaitCalls: (labels, ms) => awaitCalls(host, labels, ms),
    createSandbox: (lease, limits, round) =>
      run(lease, 0, round ? `create-${round}` : 'create', 'sandbox', limits, (context) =>
        host.provisioner.provisionMain(context, limits, round !== undefined, () => {
          beginFirstTurn(context, limits, samplingFor(context));
          host.imageNotes.noteHeld(context.pinned);
        }),
      ),
    restoreCheckpoint: (lease, limits, withSandbox) =>
      run(lease, 0, 'restore', 'sandbox', limits, (context) => restore(context, withSandbox)),
    beginStep: (lease, taskStep, limits) =>
      run(lease, taskStep, 'begin', 'sandbox', limits, (context) =>
        beginLaterStep(context, host.canaries, limits),
      ),
    runAgent: (lease, limits, taskStep, earlierSteps = []) =>
      run(lease, taskStep, 'agent', 'sandbox', limits, (context) => {
        const { doorway, uploads, isLeaving } = host;
        return runAgent(
          context,
          limits,
          { ...samplingFor(context), doorway, uploads, isLeaving },
          earlierSteps,
        );
      }),
    snapshot: (lease, taskStep, limits) => run(lease, taskStep, 'snapshot', 'sandbox', limits, exportPatches),
    verify: (lease, limits, taskStep, upcoming) =>
      run(lease, taskStep, 'verifier', 'verifier', limits, (context) =>
        verify(context, verifying(lease, context), { name: 'verifier', limits, upcoming }),
      ),
    verifyFresh: (lease, judging) =>
      run(lease, judging.earlier?.length ?? 0, judging.name, 'verifier', judging.limits, (context) =>
        verify(context, verifying(lease, context), judging),
      ),
    destroySandboxes: (lease) => cleanUp((attempt) => destroyOrGiveUp(host, host.leases.get(lease), attempt)),
    vacateSlot: (lease) => Promise.resolve(host.leases.free(lease)),
    releaseSlot: (lease, id, credited) =>
      cleanUp(() => releaseSlot(host, id, host.leases.get(lease), credited)),
  };
}
