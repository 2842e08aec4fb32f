/** What a verification has shown so far. It is kept in the lease, so that the next attempt goes on from it. */
import { z } from 'zod';
import type { SandboxBrokenError } from '../../sandbox/sandbox';

export const REWARD_FILES = ['reward.json', 'reward.txt'] as const;

const counts = z.object({
  resolved: z.boolean(),
  f2p_pass: z.int(),
  f2p_total: z.int(),
  p2p_nonpass: z.int(),
});

export const verifierRunSchema = z.object({
  version: z.literal(1),
  ended: z.enum(['exited', 'timed_out', 'deadline', 'broken']),
  allowedMs: z.number(),
  tookMs: z.number(),
  readings: z.array(
    z.object({
      file: z.enum(REWARD_FILES),
      reward: z.number().optional(),
      rewards: z.record(z.string(), z.number()).optional(),
    }),
  ),
  tests: z.union([counts, z.object({ missing: z.string() })]),
  /** What to say if this run gives no verdict. */
  why: z.string(),
  host: z.array(z.string()),
  ownLimit: z.string().optional(),
  /** Trouble on the host before this time is no later run's. */
  endedAt: z.number(),
});
export type RunFindings = z.output<typeof verifierRunSchema>;

/** A run as its sandbox tells it. */
export type Observed = Omit<RunFindings, 'version' | 'host' | 'endedAt'>;

export const withoutReadings = (ended: Observed['ended'], why: string, allowedMs = 0): Observed => ({
  ended,
  allowedMs,
  tookMs: allowedMs,
  readings: [],
  tests: { missing: why },
  why,
});

export const brokenBy = ({ detail, ownLimit }: SandboxBrokenError): Observed => ({
  ...withoutReadings('broken', detail),
  ownLimit,
});

export const canarySchema = z.object({
  version: z.literal(1),
  canary: z.discriminatedUnion('outcome', [
    z.object({
      outcome: z.literal('reported'),
      on: z.string(),
      files: z.array(z.enum(REWARD_FILES)),
      tookMs: z.number(),
    }),
    z.object({ outcome: z.literal('failed'), on: z.string(), why: z.string() }),
    z.object({ outcome: z.literal('no_room') }),
  ]),
});
