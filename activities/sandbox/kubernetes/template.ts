/** The operator's part of each pod: `--kube-pod-template`. The API server checks the fields that are not named here. */
import { z } from 'zod';
import { parseInput } from '../../../core/parse';
import { readYaml } from '../../../system/yaml';

const ours = (why: string): z.ZodOptional<z.ZodNever> => z.never(why).optional();
const off = (why: string): z.ZodOptional<z.ZodLiteral<false>> => z.literal(false, why).optional();

const NOT_ROOT = 'cannot hold: a sandbox is root, though its commands need not be';
/** What root needs to run commands as other users, end them, and work with their files. */
const NEEDED = /^(CAP_)?(ALL|SET[UG]ID|KILL|CHOWN|FOWNER|DAC_OVERRIDE)$/i;

const scalars = z.record(z.string(), z.union([z.string(), z.number(), z.boolean()]).transform(String));
const items = z.array(z.looseObject({})).default([]);

const containerSchema = z.looseObject({
  name: z.literal(
    'sandbox',
    'must be "sandbox". Put a sidecar in initContainers, with restartPolicy: Always',
  ),
  image: ours("is the task's"),
  command: ours("is the image's"),
  args: ours('are set by trialflow'),
  workingDir: ours("is the task's"),
  env: items,
  volumeMounts: items,
  imagePullPolicy: z.string().default('IfNotPresent'),
  resources: z.looseObject({ requests: scalars.default({}), limits: scalars.default({}) }).prefault({}),
  securityContext: z
    .looseObject({
      runAsUser: ours('is root for trialflow, which runs each command as its user'),
      runAsNonRoot: off(NOT_ROOT),
      readOnlyRootFilesystem: off('would leave the agent nowhere to work'),
      capabilities: z
        .looseObject({
          add: z.array(z.string()).default([]),
          drop: z
            .array(
              z.string().refine((name) => !NEEDED.test(name), 'is needed to run commands as other users'),
            )
            .optional(),
        })
        .prefault({}),
    })
    .prefault({}),
});

const templateSchema = z.strictObject({
  apiVersion: z.literal('v1').optional(),
  kind: z.literal('Pod').optional(),
  metadata: z.object({ labels: scalars.default({}), annotations: scalars.default({}) }).prefault({}),
  spec: z
    .looseObject({
      containers: z.array(containerSchema).max(1).default([]),
      initContainers: items,
      volumes: items,
      securityContext: z.looseObject({ runAsNonRoot: off(NOT_ROOT) }).default({}),
      restartPolicy: z.literal('Never', 'must be Never: a new container would have lost the work').optional(),
      activeDeadlineSeconds: ours("is the trial's deadline"),
      hostNetwork: off("would give the policy the node's network"),
      hostPID: off("would give the policy the node's processes"),
      automountServiceAccountToken: off('would give the policy a token'),
    })
    .prefault({}),
});

export interface Template {
  metadata: z.output<typeof templateSchema>['metadata'];
  spec: z.output<typeof templateSchema>['spec'];
  container: z.output<typeof containerSchema>;
}

/** Throws an InputError that names the file and the field. */
export function readTemplate(file: string | undefined): Template {
  const value = file === undefined ? {} : (readYaml(file, 'pod template', '--kube-pod-template').value ?? {});
  const { metadata, spec } = parseInput(templateSchema, value, `Invalid pod template ${file ?? ''}`);
  return { metadata, spec, container: spec.containers[0] ?? containerSchema.parse({ name: 'sandbox' }) };
}
