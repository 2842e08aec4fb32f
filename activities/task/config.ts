/** Harbor's task.toml. Unknown keys are ignored, as Harbor ignores them: real tasks have many. */
import { z } from 'zod';
import { MAX_SECONDS } from '../../core/deadlines';
import { VARIABLE_NAME } from '../../core/inputs';

/** The Compose service that the agent works in. */
export const MAIN_SERVICE = 'main';

// Harbor reads "600" as 600.
const numeric = <S extends z.ZodType>(schema: S) =>
  z.preprocess(
    (value) => (typeof value === 'string' && /^\s*\d+(\.\d+)?\s*$/.test(value) ? Number(value) : value),
    schema,
  );

const seconds = numeric(z.number().positive()).transform((value) => Math.min(value, MAX_SECONDS));
const amount = numeric(z.number().min(0)).optional();
const user = z
  .union([z.string().min(1), z.int().min(0)])
  .transform(String)
  .optional();
const env = z
  .record(
    z.string().regex(VARIABLE_NAME, 'is not a variable name'),
    z.string().regex(/^[^\0]*$/, 'holds a NUL'),
  )
  .default({});
const networkMode = z.enum(['public', 'no-network', 'allowlist']).optional();
const list = <S extends z.ZodType>(item: S) => z.array(item).default([]);
const LABEL = '[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?';
const addresses = z.union([z.ipv4(), z.ipv6(), z.cidrv4(), z.cidrv6()]);
const isAddress = (entry: string): boolean => addresses.safeParse(entry).success;
const isName = (name: string): boolean =>
  new RegExp(`^(${LABEL}\\.)*${LABEL}$`).test(name) && !isAddress(name);
const allowedHost = z
  .string()
  .max(300)
  .transform((entry) => entry.trim().toLowerCase().replace(/\.+$/, ''))
  .refine(
    (entry) => isAddress(entry) || isName(entry.replace(/^\*\./, '')),
    'must be a name such as "pypi.org" or "*.pypi.org", an IP address or a CIDR range, with no scheme, port or path',
  );
const network = { network_mode: networkMode, allowed_hosts: list(allowedHost) };
const text = z
  .string()
  .min(1)
  .regex(/^[^\0]*$/, 'holds a NUL');
const pause = numeric(z.number().min(0).max(MAX_SECONDS));
const service = z
  .string()
  .trim()
  .regex(/^[A-Za-z0-9][\w.-]*$/, 'is not the name of a Compose service')
  .default(MAIN_SERVICE);
const path = text.refine((value) => !value.split('/').includes('..'), 'must not hold ".."');

const healthcheck = z
  .object({
    command: text,
    interval_sec: pause.default(5),
    timeout_sec: seconds.default(30),
    start_period_sec: pause.default(0),
    start_interval_sec: pause.default(5),
    retries: numeric(z.int()).default(3),
  })
  .optional();

const mcpServer = z.preprocess(
  (value) => (typeof value === 'object' ? { transport: 'sse', ...value } : value),
  z.discriminatedUnion('transport', [
    z.object({ name: text, transport: z.literal('stdio'), command: text, args: list(z.string()) }),
    z.object({
      name: text,
      transport: z.enum(['sse', 'streamable-http', 'http']),
      url: z.url({ protocol: /^https?$/, error: 'must be an http:// or https:// URL' }),
      headers: z.record(z.string(), z.string()).default({}),
    }),
  ]),
);

const artifact = z.preprocess(
  (value) => (typeof value === 'string' ? { source: value } : value),
  z
    .object({ source: path, destination: z.string().optional(), exclude: list(text), service })
    .refine(({ source, service: from }) => from === MAIN_SERVICE || source.startsWith('/'), {
      path: ['source'],
      error: 'must be an absolute path in a sidecar',
    })
    .refine(({ destination = '' }) => !/^\/|\\|(^|\/)\.\.(\/|$)|^manifest\.json\/*$/.test(destination), {
      path: ['destination'],
      error: 'must be a relative path without "..", and not manifest.json',
    }),
);

const MEGABYTES: Record<string, number> = { G: 1024, M: 1, K: 1 / 1024 };

/** The old spelling of a size, such as "2G". Harbor drops one that is not a string. */
const oldSize = z.preprocess(
  (value) => (typeof value === 'string' ? value.trim().toUpperCase() : undefined),
  z
    .string()
    .regex(/^\d+(\.\d+)?\s*[GMK]$/, 'must be a number with G, M or K, such as "2G"')
    .transform((size) => Math.trunc(parseFloat(size) * (MEGABYTES[size.slice(-1)] ?? 1)))
    .optional(),
);

const environment = z
  .object({
    build_timeout_sec: seconds.default(600),
    docker_image: z.string().min(1).optional(),
    workdir: z.string().startsWith('/', 'must be an absolute path').optional(),
    os: z
      .string()
      .toLowerCase()
      .pipe(z.enum(['linux', 'windows']))
      .default('linux'),
    cpus: amount,
    memory_mb: amount,
    memory: oldSize,
    storage_mb: amount,
    storage: oldSize,
    gpus: numeric(z.int().min(0)).optional(),
    gpu_types: list(z.string()),
    tpu: z.unknown().optional(),
    ...network,
    allow_internet: z.boolean().optional(),
    env,
    mcp_servers: list(mcpServer),
    skills_dir: z.string().optional(),
    healthcheck,
  })
  .superRefine((values, context) => {
    for (const name of ['memory', 'storage'] as const) {
      const [old, current] = [values[name], values[`${name}_mb`]];
      if (old !== undefined && current !== undefined && old !== current)
        context.addIssue({
          code: 'custom',
          path: [name],
          message: `is ${old} MB but ${name}_mb is ${current}; keep one of them`,
        });
    }
  });

const agent = z.object({ timeout_sec: seconds.optional(), user, ...network }).prefault({});

const verifier = z
  .object({
    timeout_sec: seconds.default(600),
    user,
    env,
    ...network,
    environment_mode: z.enum(['shared', 'separate']).optional(),
    environment: environment.optional(),
    collect: list(z.object({ command: text, service, timeout_sec: seconds.default(60), user })),
  })
  .refine((values) => values.environment_mode !== 'shared' || !values.environment, {
    path: ['environment_mode'],
    error: 'is "shared", but the verifier has an environment of its own; keep one of them',
  })
  .prefault({});

const step = z.object({
  name: z.string().regex(/^(?!\.*$)[^/\\\p{Cc}]+$/u, 'must be the name of a folder in steps/'),
  agent,
  verifier,
  min_reward: z
    .union([numeric(z.number()).transform((reward) => ({ reward })), z.record(z.string(), z.number())])
    .default({}),
  healthcheck,
  artifacts: list(artifact),
});

const NOT_A_NAME = 'must have the form org/name';

export const taskConfigSchema = z.object({
  task: z
    .object({
      name: z.string(NOT_A_NAME).regex(/^[A-Za-z0-9][\w.-]*\/[A-Za-z0-9][\w.-]*$/, NOT_A_NAME),
    })
    .optional(),
  agent,
  verifier,
  solution: z.object({ env }).prefault({}),
  environment: environment.prefault({}),
  artifacts: list(artifact),
  multi_step_reward_strategy: z.enum(['mean', 'final']).default('mean'),
  steps: list(step).refine(
    (steps) => new Set(steps.map(({ name }) => name.normalize().toLowerCase())).size === steps.length,
    'must have different names',
  ),
});

export type TaskConfig = z.output<typeof taskConfigSchema>;
export type StepConfig = z.output<typeof step>;
export type EnvironmentConfig = z.output<typeof environment>;
export type Healthcheck = NonNullable<z.output<typeof healthcheck>>;
export type McpServer = z.output<typeof mcpServer>;
export type Artifact = z.output<typeof artifact>;
export type CollectHook = z.output<typeof verifier>['collect'][number];

/** The fields that are set and that trialflow does not honour. Running such a task would give a verdict that Harbor would not. */
export function unsupportedFields(config: TaskConfig): string[] {
  const phases = (
    prefix: string,
    of: TaskConfig | StepConfig,
  ): Record<string, Partial<EnvironmentConfig>> => ({
    [`${prefix}agent`]: of.agent,
    [`${prefix}verifier`]: of.verifier,
    [`${prefix}verifier.environment`]: of.verifier.environment ?? {},
  });
  const tables = [
    { environment: config.environment },
    phases('', config),
    ...config.steps.map((each, index) => phases(`steps.${index}.`, each)),
  ].flatMap((group) => Object.entries(group));
  return tables.flatMap(([name, { os, tpu, network_mode, allowed_hosts = [] }]) => [
    ...(os === 'windows' ? [`${name}.os = "windows"`] : []),
    ...(tpu === undefined ? [] : [`${name}.tpu`]),
    ...(network_mode !== 'allowlist' && allowed_hosts.length > 0
      ? [`${name}.allowed_hosts without ${name}.network_mode = "allowlist"`]
      : []),
  ]);
}
