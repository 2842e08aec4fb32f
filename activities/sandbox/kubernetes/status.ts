/** Reads a pod's status. The kubelet and the control plane write it, so the policy cannot. */
import type { V1ContainerStatus, V1Pod, V1PodCondition } from '@kubernetes/client-node';
import { endedFromInside, outOfMemory } from '../container';
import { LABEL } from '../docker/labels';
import { SandboxBrokenError, SandboxLostError } from '../sandbox';
import { CONTAINER } from './manifest';

/** The kubelet's words for an eviction at the pod's own limit. A node that is short "was low on resource". */
const OWN_STORAGE = /exceeds the (total )?limit|exceeded its local ephemeral storage limit/;

/** A node that is short evicts first the pods that use more than they asked for, and says so. */
const OVER_REQUEST = /exceeds its request|has larger consumption/;

const statusesOf = ({ status }: V1Pod): V1ContainerStatus[] => [
  ...(status?.initContainerStatuses ?? []),
  ...(status?.containerStatuses ?? []),
];

const stateOf = (pod: V1Pod, container: string): V1ContainerStatus['state'] =>
  statusesOf(pod).find(({ name }) => name === container)?.state;

const conditionOf = (pod: V1Pod, wanted: string): V1PodCondition | undefined =>
  pod.status?.conditions?.find(({ type }) => type === wanted);

export const isRunning = (pod: V1Pod): boolean => !!stateOf(pod, CONTAINER.sandbox)?.running;

const hasMemoryLimit = ({ spec }: V1Pod): boolean =>
  spec?.containers.find(({ name }) => name === CONTAINER.sandbox)?.resources?.limits?.memory !== undefined;

/** When a node stops reporting, the control plane marks its pods as not ready, and leaves their containers as they were. */
export const isNodeSilent = (pod: V1Pod): boolean =>
  conditionOf(pod, 'Ready')?.status === 'False' && conditionOf(pod, 'ContainersReady')?.status === 'True';

/** The image's user and folder. */
export function surveyOf(pod: V1Pod): { user: string; workdir: string } | undefined {
  const said = stateOf(pod, CONTAINER.survey)?.terminated?.message ?? '';
  const [, user, workdir] = /^(\d+:\d+) (\/.*)$/s.exec(said) ?? [];
  return user === undefined || workdir === undefined ? undefined : { user, workdir };
}

/** The scheduler's reason, until the pod has a node. */
export function whyUnscheduled(pod: V1Pod): string | undefined {
  const { status, message, reason } = conditionOf(pod, 'PodScheduled') ?? {};
  return status === 'False' ? (message ?? reason) : undefined;
}

/** Why the kubelet cannot start a container, such as for its image. */
export function setbackOf(pod: V1Pod): { reason: string; message: string } | undefined {
  const waits = statusesOf(pod).flatMap(({ state }) => state?.waiting ?? []);
  const { reason = '', message } = waits.find((wait) => wait.message) ?? {};
  return message === undefined ? undefined : { reason, message };
}

/** Set if the pod was ended from outside, or is being. */
function lossOf(pod: V1Pod, isGone: boolean): SandboxLostError | undefined {
  const { metadata, status } = pod;
  const lost = (what: string): SandboxLostError =>
    new SandboxLostError(`pod ${metadata?.name ?? ''} ${what}`, { mayBeOwnDoing: OVER_REQUEST.test(what) });
  const isEnding = isGone || !!metadata?.deletionTimestamp || status?.phase === 'Failed';
  const disruption = conditionOf(pod, 'DisruptionTarget');
  if (isEnding && disruption?.status === 'True')
    return lost(`was ended by the cluster (${disruption.reason ?? ''}): ${disruption.message ?? ''}`);
  if (status?.reason) return lost(`was ended by its node (${status.reason}): ${status.message ?? ''}`);
  if (isGone || metadata?.deletionTimestamp) return lost('was deleted');
  // The node's clock may be a little ahead.
  const hasExpired = Date.now() + 5000 > Date.parse(metadata?.annotations?.[LABEL.expires] ?? '');
  return hasExpired && hasEnded(pod) ? lost('has expired') : undefined;
}

/** The kubelet says why it evicted a pod only with its last phase, so a container's end alone settles nothing. */
const hasEnded = ({ status }: V1Pod): boolean => ['Failed', 'Succeeded'].includes(status?.phase ?? '');

/** Undefined while the pod may still run commands. `isExposed` says that its process 1 is one that a command can end. */
export function fateOf(
  { pod, isGone }: { pod: V1Pod; isGone: boolean },
  isExposed: boolean,
): SandboxLostError | SandboxBrokenError | undefined {
  const { reason, message = '' } = pod.status ?? {};
  if (reason === 'Evicted' && OWN_STORAGE.test(message))
    return new SandboxBrokenError(`it was evicted: ${message.trim()}`, false, 'storage');
  const loss = lossOf(pod, isGone);
  if (loss || !hasEnded(pod)) return loss;

  // A sidecar of the template's is killed after the sandbox, and says nothing about it.
  const end = [CONTAINER.sandbox, CONTAINER.survey]
    .map((name) => stateOf(pod, name)?.terminated)
    .find((ended, at) => ended && (at === 0 || ended.exitCode !== 0));
  const other = statusesOf(pod).find(({ state }) => state?.terminated?.exitCode);
  if (!end && other)
    return new SandboxLostError(
      `its container "${other.name}" exited with ${other.state?.terminated?.exitCode ?? ''}`,
    );
  if (end?.reason === 'OOMKilled')
    return hasMemoryLimit(pod)
      ? outOfMemory()
      : new SandboxLostError('its node ran out of memory', { mayBeOwnDoing: true });
  if (end?.reason === 'StartError')
    return new SandboxBrokenError(`it does not start: ${end.message ?? ''}`, false);
  // After a node's restart, its containers have ended for an unknown reason.
  const hasExited = end && ['Error', 'Completed'].includes(end.reason ?? '');
  return (
    (hasExited ? endedFromInside(end.exitCode, isExposed) : undefined) ??
    new SandboxLostError(`pod ${pod.metadata?.name ?? ''} was stopped on its node`)
  );
}
