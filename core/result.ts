import { z } from 'zod';
import { BLOCK_REASONS } from './credit/reasons';
import { ERROR_KINDS, LOSS_CAUSES } from './errors';
import { openEnum } from './stored';

export const stopReasonSchema = openEnum([
  'submitted',
  'max_turns',
  'response_length',
  'context_overflow',
  'format_errors',
  'agent_timeout',
  'sandbox_broken',
]);

const pathList = z.object({
  paths: z.array(z.string()),
  paths_omitted: z.int().optional().describe('Paths left out of a very long list.'),
});

const creditBlock = z.object({
  idx: z.int(),
  start_step: z.int(),
  end_step: z.int(),
  ...pathList.shape,
  reason: openEnum(BLOCK_REASONS),
  delta: z.number().nullable().describe('What the block was worth. Null unless it was judged.'),
  why: z.string().optional().describe('Why a block that was to be judged has no delta.'),
});

const credit = z.object({
  status: openEnum(['ok', 'no_eligible_block', 'unavailable']),
  why: z.string().optional(),
  selected: z.int().nullable(),
  blocks: z.array(creditBlock),
  arrays: z
    .object({
      block_tokens: z
        .int()
        .describe('Trained tokens of the block. At 0 the cut took them, and the arrays are 0.'),
      scale: z.number(),
      capped: z.boolean().describe('The cap binds, so the arrays keep only the sign of the delta.'),
    })
    .optional()
    .describe('What became of the delta in the per-token arrays, where the trial has tokens.'),
});

export const retrySchema = z.object({ step: z.string(), attempt: z.int(), cause: z.string() });

const usage = z.object({
  commands: z.int(),
  prompt_tokens: z.int().nullable().describe('Summed over turns. Null when the endpoint reports no usage.'),
  completion_tokens: z.int().nullable(),
  oom_kills: z.int().describe('Commands during which the sandbox ran out of memory.'),
});

const program = z.object({
  release: z.string().optional().describe('The version of its package.'),
  returncode: z.int().nullable().describe('Null unless it ended by itself.'),
  sequences: z.int(),
  main_share: z.number().describe("The main sequence's share of the sampled tokens."),
  rewritten_replies: z
    .int()
    .describe('Replies that it sent back changed. The policy saw them as they were sampled.'),
});

export const checkpointsSchema = z.object({
  turns: z.array(z.int()).describe('Those that have one, inherited ones included. It comes before the turn.'),
  exact: z.array(z.int()).describe('Those of them at which no process of the agent was alive.'),
  resume_turn: z
    .int()
    .nullable()
    .describe("The last exact turn of the task's latest step: where to continue it."),
  end: z
    .enum(['exact', 'inexact'])
    .nullable()
    .describe('The sandbox as the agent left it. It cannot be forked.'),
  bytes: z.int().describe("The files of the trial's own."),
  problems: z
    .array(z.object({ turn: z.int().nullable(), why: z.string() }))
    .describe('The first few turns from which on they failed or were inexact. Null is the end.'),
});

const move = z.object({
  cause: openEnum(LOSS_CAUSES),
  from_host: z.string(),
  detail: z.string(),
  turn: z.int().nullable().describe('Where it went on. Null if the agent had ended.'),
  dropped_turns: z.int().describe('Turns that were sampled again. A lost host may have had a few more.'),
});

export const forkedFromSchema = z.object({
  trial: z.string(),
  turn: z.int(),
  train_prefix: z.boolean().optional(),
});

export const trialResultSchema = z.object({
  version: z.literal(1),
  id: z.string(),
  task: z.string(),
  status: z.enum(['scored', 'failed', 'aborted']),
  stop_reason: stopReasonSchema.nullable(),
  stop_detail: z.string().nullable().describe('How the sandbox broke, when it did.'),
  reward: z.number().nullable().describe('Null unless the trial is scored. Never train on null as 0.'),
  rewards: z
    .record(z.string(), z.number())
    .nullable()
    .describe('The verdict, kept even when the trial failed later.'),
  steps: z
    .array(
      z.object({
        name: z.string(),
        stop_reason: stopReasonSchema.nullable(),
        rewards: z.record(z.string(), z.number()).nullable(),
        not_run: z.string().nullable().describe('Why the step could not begin.'),
      }),
    )
    .optional()
    .describe('For a task with steps: those that the trial came to.'),
  verifier_timed_out: z.boolean(),
  verifier_broken: z
    .boolean()
    .optional()
    .describe("The policy's work kept the verifier from reporting, so it scored 0."),
  evidence: z
    .string()
    .optional()
    .describe("Why what went wrong was the policy's doing. A failure's is in its error."),
  error: z.object({ kind: openEnum(ERROR_KINDS), message: z.string() }).nullable(),
  abort_reason: z.string().optional().describe('Set if trialflow aborted it, and no caller did.'),
  turns: z.int(),
  usage: usage.nullable(),
  program: program.optional().describe("For a program, or an external agent that called the model's routes."),
  tool_rewards: z
    .array(z.object({ turn: z.int(), tool: z.string(), reward: z.number() }))
    .default([])
    .describe('They never change the reward.'),
  weight_versions: z
    .object({ min: z.string(), max: z.string() })
    .nullable()
    .default(null)
    .describe('Over the sampled tokens, where the engine says.'),
  timings: z.record(z.string(), z.number()).describe('Seconds, for the phases that ran.'),
  retries: z.array(retrySchema),
  credit: credit.nullable(),
  test_changes: pathList
    .extend({ dropped: z.boolean().describe('They were left out of the graded patch.') })
    .nullable()
    .default(null)
    .describe('Tests and test configuration that the final patch changes. Null without a patch.'),
  login_shell: z
    .boolean()
    .optional()
    .describe("Whether the policy's commands had a login shell's environment."),
  no_patch: z.string().optional().describe('Why the trial has no final patch.'),
  patch_omits: pathList
    .extend({ rest_lost: z.string().optional().describe('Why verify "fresh" graded the patch alone.') })
    .optional()
    .describe('Changed files that the final patch cannot hold, as for their size.'),
  regrade_of: z.string().nullable().default(null),
  fork_of: forkedFromSchema.optional(),
  checkpoints: checkpointsSchema.optional(),
  moves: z.array(move).optional().describe('Each time that it went on in another slot.'),
  labels: z.record(z.string(), z.string()),
  group: z.string().nullable(),
  host: z.string().nullable(),
  submitted_at: z.iso.datetime(),
  finished_at: z.iso.datetime(),
  request_sha256: z.string().nullable(),
  task_sha256: z.string().optional().describe('The content of the task that was run.'),
});

export const progressSchema = z.object({
  doing: openEnum(['creating', 'sampling', 'retrying', 'paused', 'command', 'verifying']),
  turn: z.int(),
  since: z.iso.datetime(),
  last_error: z.string().nullable().describe('The cause of the latest retry.'),
  command: z.string().optional().describe('The start of what is running.'),
  waiting: z.string().optional().describe("What holds up a sandbox's start, such as a full cluster."),
});

export const pendingTrialSchema = z.object({
  id: z.string(),
  task: z.string(),
  status: z.enum(['queued', 'running']),
  step: z.string().nullable(),
  progress: progressSchema.optional().describe('Once it has a host. It lags by a heartbeat.'),
  turns: z.int(),
  reward: z.null(),
  labels: z.record(z.string(), z.string()),
  group: z.string().nullable(),
  host: z.string().nullable(),
  submitted_at: z.iso.datetime(),
});

export type StopReason = z.output<typeof stopReasonSchema>;
export type Retry = z.output<typeof retrySchema>;
export type Progress = z.output<typeof progressSchema>;
export type Usage = z.output<typeof usage>;
export type PathList = z.output<typeof pathList>;
export type CreditBlock = z.output<typeof creditBlock>;
export type Credit = z.output<typeof credit>;
export type Checkpoints = z.output<typeof checkpointsSchema>;
export type Move = z.output<typeof move>;
export type TrialResult = z.output<typeof trialResultSchema>;
export type PendingTrial = z.output<typeof pendingTrialSchema>;
export type Trial = TrialResult | PendingTrial;

export function isFinal(trial: Trial): trial is TrialResult {
  return trial.status !== 'queued' && trial.status !== 'running';
}

export const STATUSES = [
  ...pendingTrialSchema.shape.status.options,
  ...trialResultSchema.shape.status.options,
];
