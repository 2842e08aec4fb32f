/** The activities, by the task queue that serves them. Workflows import only their types. */
import { activityInfo, ApplicationFailure, Context } from '@temporalio/activity';
import type { Credited } from '../core/credit/arrays';
import type { Deadlines, ServerTimeouts } from '../core/deadlines';
import { digestOf } from '../core/digest';
import { clip, InputError, messageOf } from '../core/errors';
import { parseGroupId, parseGroupRequest, type GroupResult, type GroupSpec } from '../core/group';
import type { AgentEnd, Summary, Verdict } from '../core/outcome';
import { parseTrialId, parseTrialRequest, type Origin, type TrialSpec } from '../core/request';
import type { TrialResult } from '../core/result';
import { runAgent } from './agent/run-agent';
import { heartbeating } from './heartbeat';
import type { Host, Pool } from './host';
import { MAIN, destroyAllBut, mainSandbox, provision, taskIn } from './provision';
import { beginLaterStep, type Unready } from './setup/task-step';
import { acquireSlot, type Admission, type Slot } from './slots/acquire';
import { destroySandboxes, releaseSlot } from './slots/release';
import { exportPatches, type Exported, type Unavailable } from './snapshot/export';
import { FAULT_DELAYS_MS, type Step } from './steps';
import { readResult, wasCancelledEarly, writeGroup, writeResult } from './store/store';
import { verifyFresh, type Judging } from './verify/fresh';
import { judge } from './verify/judge';
import { cancelLabelled } from './visibility';

export interface CheckedRequest<Spec = TrialSpec> {
  spec: Spec;
  timeouts: ServerTimeouts;
  request_sha256: string;
  /** A cancel for this id arrived before the trial did. */
  cancelled: boolean;
}

/** Any worker runs these. */
export interface SharedActivities {
  checkRequest(id: string, request: unknown, origin: Origin): Promise<CheckedRequest>;
  recordResult(result: TrialResult): Promise<void>;
  checkGroupRequest(id: string, request: unknown, origin: Origin): Promise<CheckedRequest<GroupSpec>>;
  recordGroup(result: GroupResult): Promise<void>;
  cancelLabelled(labels: Record<string, string>): Promise<number>;
}

/** Only a host with a free slot polls for this. */
export interface SlotActivities {
  acquireSlot(admission: Admission): Promise<Slot>;
}

/** The host that holds the trial's lease runs these. */
export interface HostActivities {
  createSandbox(lease: string, limits: Deadlines): Promise<void>;
  beginStep(lease: string, taskStep: number): Promise<Unready | null>;
  runAgent(lease: string, limits: Deadlines, taskStep: number): Promise<AgentEnd>;
  snapshot(lease: string, taskStep: number): Promise<Exported | Unavailable>;
  verify(lease: string, limits: Deadlines, taskStep: number): Promise<Verdict>;
  verifyFresh(lease: string, judging: Judging): Promise<Verdict>;
  destroySandboxes(lease: string): Promise<{ attempt: number }>;
  releaseSlot(lease: string, id: string, credited?: Credited): Promise<Summary & { attempt: number }>;
}

export function sharedActivities(host: Host): SharedActivities {
  // Requests are parsed here rather than in workflow code, so that a change of schema never breaks a replay.
  const checking =
    <Spec>(parseId: (id: string) => string, parse: (request: unknown, origin: Origin) => Spec) =>
    (id: string, request: unknown, origin: Origin): Promise<CheckedRequest<Spec>> =>
      heartbeating(async () => {
        const timeouts = origin.timeouts ?? host.timeouts;
        let spec: Spec;
        try {
          parseId(id);
          spec = parse(request, { ...origin, timeouts });
          // Temporal forgets an id when its retention ends. The store does not.
          if (await readResult(host.store, id))
            throw new InputError(`The id "${id}" belongs to an earlier trial. Use a new id.`);
        } catch (error) {
          throw error instanceof InputError
            ? ApplicationFailure.nonRetryable(error.message, 'InvalidRequest')
            : error;
        }
        return {
          spec,
          timeouts,
          request_sha256: digestOf(spec),
          cancelled: await wasCancelledEarly(host.store, id),
        };
      });

  return {
    checkRequest: checking(parseTrialId, parseTrialRequest),
    checkGroupRequest: checking(parseGroupId, parseGroupRequest),
    recordResult: (result) =>
      heartbeating(async () => {
        if (!(await writeResult(host.store, result))) return;
        host.metrics.countResult(result);
        const { id, task, status, reward, stop_reason, error } = result;
        host.log.info({ trial: id, task, status, reward, stop_reason, error }, 'trial finished');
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
  return { acquireSlot: (admission) => Promise.resolve(acquireSlot(host, pool, admission, closedBecause())) };
}

export function hostActivities(host: Host): HostActivities {
  const run = <T>(leaseName: string, step: Step<T>, taskStep = 0): Promise<T> => {
    const lease = host.leases.get(leaseName)?.at(taskStep);
    if (!lease)
      throw ApplicationFailure.nonRetryable(
        `Host ${host.id} no longer holds this trial's slot.`,
        'host_lost',
      );
    return host.steps.run(lease, { ...step, name: lease.scoped(step.name) });
  };
  return {
    createSandbox: (lease, limits) =>
      run(lease, {
        name: 'create',
        kind: 'sandbox',
        work: async (step) => {
          await provision(host, step, MAIN, limits);
        },
      }),
    beginStep: (lease, taskStep) =>
      run(
        lease,
        {
          name: 'begin',
          kind: 'sandbox',
          work: async (step) => {
            await destroyAllBut(host, step, (role) => role === MAIN);
            return beginLaterStep(await mainSandbox(host, step.lease), step, taskIn(step.lease, MAIN));
          },
        },
        taskStep,
      ),
    runAgent: (lease, limits, taskStep) =>
      run(lease, { name: 'agent', kind: 'sandbox', work: (step) => runAgent(host, step, limits) }, taskStep),
    snapshot: (lease, taskStep) =>
      run(lease, { name: 'snapshot', kind: 'sandbox', work: (step) => exportPatches(host, step) }, taskStep),
    verify: (lease, limits, taskStep) =>
      run(
        lease,
        {
          name: 'verifier',
          kind: 'verifier',
          work: (step) => judge(host, step, { role: MAIN, name: 'verifier', limits }),
        },
        taskStep,
      ),
    verifyFresh: (lease, judging) =>
      run(lease, { name: judging.name, kind: 'verifier', work: (step) => verifyFresh(host, step, judging) }),

    destroySandboxes: (leaseName) =>
      heartbeating(async () => {
        const { attempt } = activityInfo();
        const lease = host.leases.get(leaseName);
        try {
          if (lease) await destroySandboxes(host, lease);
        } catch (error) {
          // An engine that stays down has stopped its containers, and the reaper removes them when it is back.
          const nextRetryDelay = FAULT_DELAYS_MS[attempt - 1];
          throw ApplicationFailure.create({
            message: clip(messageOf(error)),
            type: 'sandbox',
            nextRetryDelay,
            nonRetryable: nextRetryDelay === undefined,
          });
        }
        return { attempt };
      }),
    releaseSlot: (lease, id, credited) =>
      heartbeating(async () => ({
        ...(await releaseSlot(host, id, host.leases.get(lease), credited)),
        attempt: activityInfo().attempt,
      })),
  };
}
