import { appendFileSync, writeFileSync } from 'node:fs';
import { basename, join } from 'node:path';
import { z } from 'zod';
import { sha256 } from '../../core/digest';
import { trialRequestSchema } from '../../core/request';
import { retrySchema, trialResultSchema, type Retry } from '../../core/result';
import { listDir, nullIfMissing, readText } from '../files';
import { poolSchema } from '../host';

export const leaseSchema = z.object({
  version: z.literal(1),
  trial: trialResultSchema.pick({
    id: true,
    task: true,
    labels: true,
    group: true,
    submitted_at: true,
    request_sha256: true,
  }),
  run_id: z.string(),
  /** The attempt of the acquiring activity that took the slot. */
  attempt: z.int(),
  temporal: z.string(),
  spec: trialRequestSchema,
  task_dir: z.string(),
  /** The task's limits, after the gateway's overrides. */
  timeouts: z.object({
    build_sec: z.number(),
    agent_sec: z.number().optional(),
    verifier_sec: z.number(),
    steps: z.array(z.object({ agent_sec: z.number(), verifier_sec: z.number() })).optional(),
  }),
  pool: poolSchema,
  secret: z.string(),
});
export type LeaseData = z.output<typeof leaseSchema>;

/** This attempt no longer speaks for its trial, and must change nothing. */
export class FencedError extends Error {}

/** A lease that has been freed has no files. */
const showsClosed = (files: string[]): boolean => files.length === 0 || files.includes('closed');

const numbersIn = (files: string[], prefix: string): number[] =>
  files.filter((name) => name.startsWith(`${prefix}.`)).map((name) => Number(name.slice(prefix.length + 1)));

/** A slot in use: a folder that holds what the host knows of the trial until the slot is released. */
export class Lease {
  constructor(
    readonly dir: string,
    readonly data: LeaseData,
    /** Which of the task's [[steps]] is being worked on. Each has commands and records of its own. */
    readonly taskStep = 0,
  ) {}

  at(taskStep: number): Lease {
    return new Lease(this.dir, this.data, taskStep);
  }

  /** A name that no other task step has. */
  scoped(name: string): string {
    return this.taskStep === 0 ? name : `${name}-step${this.taskStep + 1}`;
  }

  get id(): string {
    return this.data.trial.id;
  }

  get name(): string {
    return basename(this.dir);
  }

  get isClosed(): boolean {
    return showsClosed(listDir(this.dir));
  }

  /** False for a slot that was taken by an attempt which Temporal had already given up on. */
  get wasUsed(): boolean {
    return listDir(this.dir).some((name) => name.startsWith('claim-'));
  }

  path(file: string): string {
    return join(this.dir, file);
  }

  /** The id of one of the trial's commands. The policy cannot guess it, so it cannot plant an outcome. */
  commandId(label: string): string {
    return sha256(`${this.data.secret}/${this.scoped('')}/${label}`).slice(0, 24);
  }

  /** The numbers N for which a file `<prefix>.N` exists, in order. */
  numbered(prefix: string): number[] {
    return numbersIn(listDir(this.dir), prefix).sort((a, b) => a - b);
  }

  /** Fences every earlier attempt at `step`, in any process. */
  claim(step: string, attempt: number): void {
    this.assertCurrent(step, attempt);
    writeFileSync(this.path(`claim-${step}.${attempt}`), '');
  }

  assertCurrent(step: string, attempt: number): void {
    const files = listDir(this.dir);
    if (showsClosed(files)) throw new FencedError('the trial is over');
    if (numbersIn(files, `claim-${step}`).some((claimed) => claimed > attempt))
      throw new FencedError('a later attempt took over');
  }

  /** Fences every step, so that nothing is made or sampled behind the back of cleanup. */
  close(): void {
    try {
      writeFileSync(this.path('closed'), '');
    } catch (error) {
      nullIfMissing(error);
    }
  }

  noteRetry(retry: Retry): void {
    appendFileSync(this.path('retries.jsonl'), `${JSON.stringify(retry)}\n`);
  }

  retries(): Retry[] {
    return wholeLines(readText(this.path('retries.jsonl'))).map((line) =>
      retrySchema.parse(JSON.parse(line)),
    );
  }
}

/** The lines of an append-only file, without one that a crash cut short. */
export function wholeLines(text: string | null): string[] {
  return (text ?? '').split('\n').slice(0, -1);
}
