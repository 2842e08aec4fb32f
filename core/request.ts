import { z } from 'zod';
import { MAX_SECONDS } from './deadlines';
import { inputsSchema, jsonObject } from './inputs';
import { labelTerms } from './names';
import { parseInput } from './parse';

// Ids become file and container names, so they are limited to what both allow.
export const idSchema = z
  .string()
  .regex(
    /^[A-Za-z0-9][A-Za-z0-9._-]{0,159}$/,
    'use up to 160 letters, digits, ".", "_" or "-", starting with a letter or digit',
  );

export const MAX_TURNS = 10_000;
export const DEFAULT_IDLE_SEC = 600;

/** For what neither a request nor the host's agent config sets. */
export const AGENT_DEFAULTS = { actions: 'tool', max_turns: 100, command_timeout_sec: 30 } as const;

const configurable = (key: keyof typeof AGENT_DEFAULTS): string =>
  `The default is that of the host's agent config, else ${AGENT_DEFAULTS[key]}.`;

const seconds = z.number().positive().max(MAX_SECONDS);

const folderName = (inside: string): z.ZodString =>
  z
    .string()
    .min(1)
    .max(255)
    .refine(
      (name) => !/[\\\p{Cc}]/u.test(name) && name.split('/').every((part) => !['', '.', '..'].includes(part)),
      `must name a folder inside ${inside}`,
    );

export const TOOL_FORMATS = [
  'hermes',
  'qwen3_coder',
  'glm',
  'llama3',
  'harmony',
  'deepseek_v3',
  'deepseek_dsml',
  'kimi_k2',
  'kimi_k3',
] as const;
export type ToolFormat = (typeof TOOL_FORMATS)[number];

const toolNames = z.array(z.string().max(200)).max(500);

export const endpointSchema = z
  .url({ protocol: /^https?$/, error: 'must be an http:// or https:// URL' })
  .max(2000)
  .refine(
    (url) => !/^[^/]*\/\/[^/]*@|[?#]/.test(url),
    'must hold no credentials or query: requests are kept in the workflow history',
  );

export const RESERVED_SAMPLING_KEYS = [
  'model',
  'messages',
  'tools',
  'stream',
  'n',
  'api_key',
  'headers',
  'extra_headers',
];

const sampling = jsonObject(64).superRefine((values, context) => {
  for (const key of RESERVED_SAMPLING_KEYS.filter((reserved) => reserved in values))
    context.addIssue({ code: 'custom', path: [key], message: 'is not a sampling setting' });
});

/** Temporal's limit for one search attribute. */
const MAX_LABEL_BYTES = 2048;

export const labelsSchema = z
  .record(
    z.string().regex(/^[\w.-]{1,64}$/, 'use up to 64 letters, digits, ".", "_" or "-"'),
    z.union(
      [z.string().max(180), z.number().transform(String)],
      'must be text of up to 180 characters, or a number',
    ),
  )
  .refine((labels) => Object.keys(labels).length <= 32, 'at most 32 labels');

export const agentNameSchema = z
  .string()
  .regex(/^[a-z0-9][a-z0-9._-]{0,63}$/, 'use up to 64 small letters, digits, ".", "_" or "-"');

const agent = z.strictObject({
  name: agentNameSchema
    .default('bash')
    .describe('bash, tool, oracle, nop, external, program, or one that "trialflow agents ls" lists.'),
  command: z
    .string()
    .max(65_536)
    .regex(/\S/, 'must not be blank')
    .optional()
    .describe('For the agent "program": what bash runs in the sandbox.'),
  idle_timeout_sec: seconds
    .optional()
    .describe(`For the agent "external": silence that aborts it. The default is ${DEFAULT_IDLE_SEC}.`),
  actions: z.enum(['tool', 'text']).optional().describe(configurable('actions')),
  max_turns: z.int().positive().max(MAX_TURNS).optional().describe(configurable('max_turns')),
  command_timeout_sec: seconds.optional().describe(configurable('command_timeout_sec')),
  login_shell: z
    .boolean()
    .optional()
    .describe("False keeps a login shell's environment from the agent's commands."),
  max_user_turns: z.int().positive().optional().describe('Tool agent: rounds of tool replies.'),
  max_parallel_calls: z
    .int()
    .positive()
    .max(64)
    .default(1)
    .describe('Tool agent: calls of one reply that are run.'),
  max_tool_response_length: z
    .int()
    .positive()
    .max(500_000)
    .default(10_000)
    .describe('Tool agent: characters.'),
  tool_response_truncate_side: z
    .enum(['left', 'right', 'middle'])
    .default('middle')
    .describe('Tool agent: the part that is cut.'),
});

const policy = z.strictObject({
  api: z
    .enum(['chat', 'sglang', 'vllm', 'llamacpp'])
    .default('chat')
    .describe('All but chat are token-in, token-out.'),
  base_url: endpointSchema,
  model: z.string().min(1).max(500),
  sampling: sampling.default({}),
  tokenizer: folderName('the tokenizers directory, or a hub id')
    .optional()
    .describe('A folder in --tokenizers-dir, or a hub id. The default is the model.'),
  template_options: z
    .record(z.string().max(100), z.union([z.boolean(), z.number(), z.string().max(200)]))
    .optional()
    .describe('Variables of the chat template, such as enable_thinking.'),
  tool_format: z
    .enum(TOOL_FORMATS)
    .optional()
    .describe("How the model writes tool calls. The default is the chat template's way."),
  context_length: z
    .int()
    .positive()
    .optional()
    .describe("The engine's limit. Without it, the engine is asked."),
  routed_experts: z
    .strictObject({ layers: z.int().positive().max(1024), top_k: z.int().positive().max(128) })
    .optional(),
  request_timeout_sec: seconds
    .default(1800)
    .describe('A call with no reply after this long is a transient error.'),
  retry_sec: z
    .number()
    .min(0)
    .max(MAX_SECONDS)
    .default(60)
    .describe('How long one turn retries transient errors.'),
});

const limits = z.strictObject({
  agent_timeout_sec: seconds.optional(),
  client_timeout_sec: seconds
    .optional()
    .describe('The backstop: the trial ends before it, queueing included.'),
  response_length: z
    .int()
    .positive()
    .optional()
    .describe('Tokens after the first prompt, observations included.'),
  max_seq_len: z.int().positive().optional().describe('Tokens in all, the first prompt included.'),
});

const credit = z.strictObject({
  rule: z.enum(['strict', 'net']).default('strict'),
  blocks: z.enum(['one', 'all']).default('one'),
  max_blocks: z
    .int()
    .positive()
    .max(32)
    .default(8)
    .describe('For "all". Each costs a sandbox and a verification.'),
  utility: z.enum(['report', 'reward']).default('report'),
  key: z.string().max(1000).optional().describe('Seeds the choice of block. The default is the trial id.'),
  w_f: z.number().min(0).default(0.5),
  w_g: z.number().min(0).default(0.5),
  lambda: z.number().min(0).default(0.1),
  cap: z.number().positive().default(2),
  control: z.boolean().default(true),
});

export const CHECKPOINT_DEFAULTS = { every_turns: 1, max_mb: 2048, max_moves: 3, max_dropped_turns: 100 };

const withDefault = (key: keyof typeof CHECKPOINT_DEFAULTS, about: string): string =>
  `${about} The default is ${CHECKPOINT_DEFAULTS[key]}.`;

const checkpoints = z.strictObject({
  every_turns: z
    .int()
    .positive()
    .max(MAX_TURNS)
    .exactOptional()
    .describe(withDefault('every_turns', 'Turns from one to the next.')),
  max_mb: z
    .number()
    .positive()
    .exactOptional()
    .describe(withDefault('max_mb', 'For the files of all of them.')),
  max_moves: z
    .int()
    .min(0)
    .max(100)
    .exactOptional()
    .describe(withDefault('max_moves', 'After a lost host or sandbox.')),
  max_dropped_turns: z
    .int()
    .min(0)
    .exactOptional()
    .describe(withDefault('max_dropped_turns', 'Over all those moves.')),
});

export const forkOfSchema = z.strictObject({
  trial: idSchema,
  turn: z.int().min(0).describe('The turns before it are inherited, and it is sampled anew.'),
  train_prefix: z
    .boolean()
    .optional()
    .describe('Gives the inherited tokens a mask of 1, as in a partial rollout.'),
  allow_inexact: z.boolean().optional().describe('Does without the processes that were alive at that turn.'),
});

const patterns = z.array(z.string().min(1).max(200)).max(64).default([]);

const testPaths = z
  .strictObject({ also: patterns, except: patterns })
  .describe('Patterns as in .gitignore, laid over the built-in rule for tests and their configuration.');

const guards = z.strictObject({
  drop_test_changes: z
    .boolean()
    .default(false)
    .describe('Leaves them out of the graded patch. Needs verify "fresh".'),
  prune_git_future: z.boolean().default(false).describe('Removes the git objects that HEAD cannot reach.'),
  no_network: z.boolean().default(false).describe("Turns the agent's network off, whatever the task says."),
});

/**
 * A new field should be `.optional()`, with its default applied where it is used. A default that is filled in here
 * travels with the request, and a worker of an earlier release refuses a field that it does not know.
 */
export const trialRequestSchema = z.strictObject({
  task: folderName('the tasks directory').describe(
    'A folder in the tasks directory, or "sha256:…" in the store.',
  ),
  ...inputsSchema.shape,
  agent: agent.prefault({}),
  policy: policy.optional(),
  limits: limits.prefault({}),
  tool_selection: toolNames.optional().describe('The tools of this sample. Absent or empty means all.'),
  extra_info: z
    .object({ tool_selection: toolNames.nullish() })
    .optional()
    .describe("A row's, as verl carries it. Only tool_selection is kept."),
  verify: z.enum(['task', 'fresh']).default('task'),
  guards: guards.prefault({}),
  test_paths: testPaths.prefault({}),
  credit: credit.optional(),
  regrade_of: idSchema.optional().describe("Verifies this trial's stored patch. Needs the nop agent."),
  checkpoints: checkpoints.optional().describe('Lets the trial be forked, and outlive its host.'),
  fork_of: forkOfSchema
    .optional()
    .describe("What the request leaves out, the task too, is then the parent's."),
  priority: z
    .enum(['high', 'normal', 'low'])
    .default('normal')
    .describe('Orders the queue for slots. Give evaluation "high".'),
  labels: labelsSchema
    .refine(
      (labels) => Buffer.byteLength(JSON.stringify(labelTerms(labels))) <= MAX_LABEL_BYTES,
      `must take at most ${MAX_LABEL_BYTES} bytes together, keys included, and 4 more for each`,
    )
    .default({}),
});

/** A request as a caller writes it. */
export type TrialRequest = z.input<typeof trialRequestSchema>;
/** A request with every default filled in. */
export type TrialSpec = z.output<typeof trialRequestSchema>;
export type PolicySpec = z.output<typeof policy>;
export type Grading = Pick<TrialSpec, 'verify' | 'guards' | 'test_paths'>;
export type Guards = z.output<typeof guards>;
export type ForkOf = z.output<typeof forkOfSchema>;
export type CreditSpec = z.output<typeof credit>;

export function parseTrialId(id: unknown): string {
  return parseInput(idSchema, id, `Invalid id ${JSON.stringify(id)}`);
}

/** The agents that the worker drives. Any other is a program in the sandbox. */
export const OWN_AGENTS = ['bash', 'tool', 'oracle', 'nop', 'external'];

export const isProgram = (agentName: string): boolean => !OWN_AGENTS.includes(agentName);

export const hasPolicy = (agentName: string): boolean => agentName !== 'oracle' && agentName !== 'nop';

/** Our name for the agent that Harbor and miles call `name`. */
export const fromHarborName = (name: string): string => (name === 'mini-swe-agent' ? 'bash' : name);

/** miles gives each trial an endpoint of its own, which records the conversation. */
export const isMilesSession = (baseUrl: string): boolean => /\/sessions\/[^/]+\/v1\/*$/.test(baseUrl);

export const isTokenizerName = (name: string): boolean => policy.shape.tokenizer.safeParse(name).success;

/** Empty means all. */
export function selectedTools({ tool_selection = [], extra_info }: TrialSpec): string[] {
  return tool_selection.length > 0 ? tool_selection : (extra_info?.tool_selection ?? []);
}
