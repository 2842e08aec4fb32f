/** The pod of a sandbox. */
import { digestOf } from '../../../core/digest';
import type { Environment } from '../../task/environment';
import { keeperScript } from '../docker/keeper';
import { LABEL } from '../docker/labels';
import type { SandboxRef, SandboxSpec } from '../sandbox';
import { bundledScript } from '../shell';
import type { Template } from './template';

export const CONTAINER = { sandbox: 'sandbox', survey: 'survey', cutter: 'no-network' };

const START_DIR = '/.trialflow-pod';
/** Process 1, unless an ENTRYPOINT stays up. */
export const KEEPER_ARGV = ['bash', '-p', `${START_DIR}/start`];
const START_ANNOTATION = 'trialflow.start';

/** Beyond `storage_mb`, the room that a verifier, the patches and a program get before the kubelet evicts the pod. */
export const STORAGE_SPARE_MB = 4096;

export const hostSelector = (hostId: string): string => `${LABEL.host}=${hostId}`;

/** A trial's id may be too long for a name, and hold letters that a name may not. */
export function podName(hostId: string, { trialId, role }: SandboxRef): string {
  const readable = trialId.toLowerCase().replace(/[^a-z\d]+/g, '-');
  return `trialflow-${readable.slice(0, 35)}-${digestOf([hostId, trialId, role]).slice(0, 16)}`;
}

/** Kubernetes would take `$(NAME)` for a variable. */
const literal = (text: string): string => text.replaceAll('$', '$$$$');

/**
 * The ENTRYPOINT cannot be read here, and may be a bare shell or Python. So its argument is a file that starts the keeper
 * whether it is executed, or read by one of those.
 */
const startScript = (expiresAt: number): string => `#!/bin/sh
''':'
[ "$1" ] || exec bash -p "$0" keep
${keeperScript(String(Math.ceil(expiresAt / 1000)))}
exit
'''
import os, sys
os.execlp("bash", "bash", "-p", sys.argv[0], "keep")
`;

/** Only a container that runs as the image says can tell its user and folder. The answer is kept in the pod's status. */
const SURVEY = 'printf "%s:%s %s" "$EUID" "${GROUPS[0]}" "$PWD" >/dev/termination-log';

type Needs = Pick<Environment, 'cpus' | 'memoryMb' | 'storageMb' | 'gpus' | 'network' | 'workdir'>;

const cores = (quantity: string): number => parseFloat(quantity) / (quantity.endsWith('m') ? 1000 : 1);

/** The task's limits go over the template's. Memory is never overcommitted, since it cannot be taken back. */
function resourcesOf(
  { cpus, memoryMb, storageMb, gpus }: Needs,
  { requests, limits, ...rest }: Template['container']['resources'],
): object {
  const memory = memoryMb ? { memory: `${Math.ceil(memoryMb)}Mi` } : {};
  const devices = gpus ? { 'nvidia.com/gpu': String(gpus) } : {};
  const millicores = (count: number): string => `${Math.ceil(1000 * count)}m`;
  const storage = (mb: number): object => ({ 'ephemeral-storage': `${Math.ceil(mb)}Mi` });
  return {
    ...rest,
    requests: {
      ...(storageMb && storage(storageMb)),
      ...requests,
      ...(cpus && { cpu: millicores(Math.min(cpus, cores(requests.cpu ?? 'Infinity'))) }),
      ...memory,
      ...devices,
    },
    limits: {
      ...limits,
      ...(storageMb && storage(storageMb + STORAGE_SPARE_MB)),
      ...(cpus && { cpu: millicores(cpus) }),
      ...memory,
      ...devices,
    },
  };
}

export interface PodPlan {
  hostId: string;
  spec: Omit<SandboxSpec, 'task'> & { task: { environment: Needs } };
  image: string;
  template: Template;
  /** The PriorityClass of a sandbox that finished work waits for. */
  urgentClass: string | undefined;
  /** Whether a pod without a network takes its interfaces down. Otherwise that is left to a NetworkPolicy. */
  cutsLinks: boolean;
}

function containersOf({ spec, image, template, cutsLinks }: PodPlan): { own: object[]; init: object[] } {
  const { environment } = spec.task;
  const { container } = template;
  const { imagePullPolicy, securityContext } = container;
  const shared = {
    image,
    imagePullPolicy,
    workingDir: environment.workdir,
    resources: resourcesOf(environment, container.resources),
  };
  const asRootWith = (...more: string[]): object => ({
    ...securityContext,
    runAsUser: 0,
    capabilities: { ...securityContext.capabilities, add: [...securityContext.capabilities.add, ...more] },
  });
  const bash = (script: string): string[] => ['bash', '-p', '-c', literal(script)];
  const address = (name: string, fieldPath: string): object => ({
    name,
    valueFrom: { fieldRef: { fieldPath } },
  });

  const survey = { ...shared, name: CONTAINER.survey, command: bash(SURVEY), securityContext };
  const cutter = {
    ...shared,
    name: CONTAINER.cutter,
    command: bash(bundledScript('sandbox/kubernetes/cut-links.sh')),
    env: [address('POD_IP', 'status.podIP'), address('NODE_IP', 'status.hostIP')],
    securityContext: asRootWith('NET_ADMIN'),
  };
  const sandbox = {
    ...container,
    ...shared,
    args: KEEPER_ARGV.slice(-1),
    env: [
      ...container.env.filter(({ name }) => !Object.hasOwn(spec.env, String(name))),
      ...Object.entries(spec.env).map(([name, value]) => ({ name, value: literal(value) })),
    ],
    volumeMounts: [...container.volumeMounts, { name: 'trialflow', mountPath: START_DIR, readOnly: true }],
    // `chroot` is how a runner becomes another user.
    securityContext: asRootWith('SYS_CHROOT'),
  };
  // Such a sandbox could bring its interfaces up again, so only a NetworkPolicy can hold it.
  const isMighty =
    securityContext.privileged === true ||
    securityContext.capabilities.add.some((name) => /(NET|SYS)_ADMIN$|^ALL$/i.test(name));
  return {
    own: [sandbox],
    init: [survey, ...(!environment.network && cutsLinks && !isMighty ? [cutter] : [])],
  };
}

export function manifestOf(plan: PodPlan): object {
  const { hostId, spec, template, urgentClass } = plan;
  const { own, init } = containersOf(plan);
  const start = {
    path: 'start',
    mode: 0o755,
    fieldRef: { fieldPath: `metadata.annotations['${START_ANNOTATION}']` },
  };
  return {
    apiVersion: 'v1',
    kind: 'Pod',
    metadata: {
      name: podName(hostId, spec),
      labels: {
        ...template.metadata.labels,
        'app.kubernetes.io/managed-by': 'trialflow',
        [LABEL.host]: hostId,
        'trialflow.network': spec.task.environment.network ? 'public' : 'none',
      },
      annotations: {
        // An autoscaler would otherwise end an hour's work to pack its nodes.
        'cluster-autoscaler.kubernetes.io/safe-to-evict': 'false',
        'karpenter.sh/do-not-disrupt': 'true',
        ...template.metadata.annotations,
        [LABEL.trial]: spec.trialId,
        [LABEL.role]: spec.role,
        [LABEL.expires]: new Date(spec.expiresAt).toISOString(),
        [START_ANNOTATION]: startScript(spec.expiresAt),
      },
    },
    spec: {
      hostname: 'sandbox',
      enableServiceLinks: false,
      ...template.spec,
      ...(spec.isUrgent && urgentClass !== undefined && { priorityClassName: urgentClass }),
      securityContext: { seccompProfile: { type: 'RuntimeDefault' }, ...template.spec.securityContext },
      automountServiceAccountToken: false,
      restartPolicy: 'Never',
      // The keeper exits on time. This is for an ENTRYPOINT that never starts it, and counts from the pod's start.
      activeDeadlineSeconds: Math.max(Math.ceil((spec.expiresAt - Date.now()) / 1000), 1),
      // The keeper ignores SIGTERM, and with 0 every deletion would be a forced one.
      terminationGracePeriodSeconds: 1,
      initContainers: [...template.spec.initContainers, ...init],
      containers: own,
      volumes: [...template.spec.volumes, { name: 'trialflow', downwardAPI: { items: [start] } }],
    },
  };
}
