/** Brings a sandbox's pod to run, and removes it. */
import type { V1Pod } from '@kubernetes/client-node';
import { setTimeout as sleep } from 'node:timers/promises';
import pLimit from 'p-limit';
import { InputError, TrialError } from '../../../core/errors';
import { inTurn } from '../../../system/shared-work';
import { pullError } from '../registry';
import { BuildError, type Wait } from '../sandbox';
import { ApiError, backoffMs, nullIf, type Cluster } from './cluster';
import { manifestOf, podName, STORAGE_SPARE_MB, type PodPlan } from './manifest';
import type { Followed, Pods } from './pods';
import { fateOf, isNodeSilent, isRunning, setbackOf, whyUnscheduled } from './status';
import type { Template } from './template';

const CREATES_AT_ONCE = 8;
/** While a quota is full, a host asks this often, however many of its sandboxes wait. So urgent ones mostly get what comes free. */
const QUOTA_RETRY_MS = { urgent: 200, other: 2000 };
/** A node that works removes a pod in two seconds. */
const REMOVAL_MS = 15_000;

const PULL_SECRETS = ' Nodes read logins from the imagePullSecrets of --kube-pod-template.';

/** Nothing uses the quota, and the pod is still too large. A quota of 0 is a pause. */
const NEVER_FITS = /used: (?:[^=, ]+=0,)+ limited: (?![^ ]*=0(,|$))/;

/** The sandboxes that a quota has refused ask in turn, and slowly while it goes on refusing. */
class QuotaLine {
  private readonly turns = pLimit(1);
  private refusedAt = Date.now();

  constructor(private readonly pauseMs: number) {}

  ask<T>(request: () => Promise<T>, signal: AbortSignal): Promise<T> {
    return inTurn(this.turns, signal, async () => {
      await sleep(Math.max(this.refusedAt + this.pauseMs - Date.now(), 0), undefined, { signal });
      return request().catch((error: unknown) => {
        this.refusedAt = Date.now();
        throw error;
      });
    });
  }
}

type Plan = Omit<PodPlan, 'hostId' | 'cutsLinks'>;

export class Launcher {
  private readonly creating = pLimit(CREATES_AT_ONCE);
  private readonly lines = {
    urgent: new QuotaLine(QUOTA_RETRY_MS.urgent),
    other: new QuotaLine(QUOTA_RETRY_MS.other),
  };
  /** Until the cluster has refused the capability. */
  private cutsLinks = true;

  constructor(
    private readonly pods: Pods,
    private readonly hostId: string,
  ) {}

  /** Gives the pod once it runs, or has ended. It adopts one that exists. */
  async launch(plan: Plan, signal: AbortSignal): Promise<Followed> {
    const { spec, image } = plan;
    try {
      const followed = await this.admit(plan, signal);
      await followed.until(() => {
        if (fateOf(followed, false) ?? isRunning(followed.pod)) return true;
        const wait = waitOf(followed.pod, image);
        spec.onWait?.(wait);
        return undefined;
      }, signal);
      return followed;
    } finally {
      spec.onWait?.(undefined);
    }
  }

  /** Resolves once the pod's processes have ended, or its node has failed to say so. */
  async remove(name: string): Promise<void> {
    const { cluster } = this.pods;
    const { namespace } = cluster;
    const request = (body: object = {}): Promise<V1Pod | null> =>
      cluster
        .patiently(() => cluster.core((api) => api.deleteNamespacedPod({ name, namespace, body })))
        .catch(nullIf('NotFound', 'Conflict'));
    const pod = await request();
    if (!pod) return;
    const followed = this.pods.follow(pod);
    const isOver = (): true | undefined => followed.isGone || isNodeSilent(followed.pod) || undefined;
    await followed.until(isOver, AbortSignal.timeout(REMOVAL_MS)).catch(() => undefined);
    if (followed.isGone) return;
    // A node that returns ends the pods that the API server no longer has.
    await request({ gracePeriodSeconds: 0, preconditions: { uid: followed.uid } });
    await this.pods.refresh(followed);
  }

  private async admit(plan: Plan, signal: AbortSignal): Promise<Followed> {
    const [{ pods, hostId }, { spec }] = [this, plan];
    const name = podName(hostId, spec);
    const { cluster } = pods;
    let line: QuotaLine | undefined;
    for (let tries = 0; ; tries++) {
      const { cutsLinks } = this;
      const asked = { namespace: cluster.namespace, body: {}, fieldValidation: 'Strict' };
      // Not abortable: the server would finish it unseen, perhaps after cleanup had looked.
      const create = (): Promise<V1Pod> =>
        cluster.core((api) => api.createNamespacedPod(asked), manifestOf({ ...plan, hostId, cutsLinks }));
      try {
        return pods.follow(await (line ? line.ask(create, signal) : inTurn(this.creating, signal, create)));
      } catch (error) {
        if (!(error instanceof ApiError)) throw error;
        // A quota is checked first, and may be full of this very pod.
        const found =
          error.reason === 'AlreadyExists'
            ? await pods.find(name)
            : pods.all.find((pod) => pod.name === name);
        if (found) return found;
        if (error.message.includes('exceeded quota') && !NEVER_FITS.test(error.message)) {
          spec.onWait?.({ why: error.message.replace(/^.*is forbidden: /, ''), isForRoom: true });
          line = spec.isUrgent ? this.lines.urgent : this.lines.other;
        } else if (error.isOutage || error.code === 409 || /status unknown for quota/.test(error.message)) {
          spec.onWait?.({ why: `The API server took no pod: ${error.message}`, isForRoom: true });
          await sleep(backoffMs(tries, 5000), undefined, { signal });
        } else if (cutsLinks && error.message.includes('NET_ADMIN')) this.cutsLinks = false;
        else throw refusal(error);
      }
    }
  }
}

/** Has the API server judge the template and the namespace, without making a pod. A quota or a limit is left to each task. */
export async function rehearse(cluster: Cluster, hostId: string, template: Template): Promise<void> {
  const task = { environment: { network: true } };
  const spec = { trialId: 'rehearsal', role: 'main', task, env: {}, expiresAt: Date.now() + 60_000 };
  const pod = manifestOf({ hostId, spec, image: 'none', template, urgentClass: undefined, cutsLinks: false });
  const asked = { namespace: cluster.namespace, body: {}, fieldValidation: 'Strict', dryRun: 'All' };
  await cluster
    .core((api) => api.createNamespacedPod(asked), pod)
    .catch((error: unknown) => {
      if (!(error instanceof ApiError) || error.isOutage) throw error;
      if ([400, 404, 422].includes(error.code) || /violates PodSecurity/.test(error.message))
        throw new InputError(
          `The cluster refuses a sandbox's pod: ${error.message}. Check --kube-namespace and --kube-pod-template.`,
        );
    });
}

/** Throws if waiting will not bring the image. */
function waitOf(pod: V1Pod, image: string): Wait | undefined {
  const unscheduled = whyUnscheduled(pod);
  if (unscheduled !== undefined) return { why: unscheduled, isForRoom: true };
  const setback = setbackOf(pod);
  if (!setback) return undefined;
  const { reason, message } = setback;
  if (reason === 'ErrImageNeverPull') throw new BuildError(`Cannot use ${image}: ${message}`);
  if (['ErrImagePull', 'ImagePullBackOff', 'InvalidImageName'].includes(reason)) {
    const error = pullError(image, { verdict: message }, PULL_SECRETS);
    if (error instanceof BuildError) throw error;
  }
  return { why: message, isForRoom: false };
}

function refusal({ message }: ApiError): TrialError {
  const isTasks = NEVER_FITS.test(message) || /\.(image|workingDir|env\[\d+\]\.name): /.test(message);
  const remedy = message.includes('must specify')
    ? ' Give default resources in --kube-pod-template, or in a LimitRange.'
    : message.includes('ephemeral-storage')
      ? ` A pod's limit is ${STORAGE_SPARE_MB} MB above the task's storage_mb.`
      : '';
  return new TrialError(
    isTasks ? 'task' : 'sandbox',
    `The cluster refuses the sandbox's pod: ${message}${remedy}`,
  );
}
