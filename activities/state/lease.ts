import { basename } from 'node:path';
import { z } from 'zod';
import { sha256 } from '../../core/digest';
import { inputsRefSchema } from '../../core/inputs';
import { poolSchema } from '../../core/pool';
import { heldProgramSchema } from '../../core/program';
import { trialRequestSchema } from '../../core/request';
import { trialResultSchema } from '../../core/result';
import type { Entry } from '../../core/trajectory';
import { Fence } from './fence';
import type { Folder } from './folder';
import { Journal, readJournal, seedJournal, type Writer } from './journal';
import { Markers } from './markers';
import { Outcomes } from './outcomes';
import { Spool } from './spool';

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
  /** How often the trial had moved. */
  stay: z.int().optional(),
  admitted_at: z.number().optional(),
  temporal: z.string(),
  spec: trialRequestSchema,
  inputs: inputsRefSchema.optional(),
  /** This host's copy of the task. A trial that the first release admitted has none, and reads the task where it is. */
  task_dir: z.string(),
  pinned: z.object({ sha256: z.string(), dir: z.string() }).optional(),
  /** The task's limits, after the gateway's overrides. */
  timeouts: z.object({
    build_sec: z.number(),
    agent_sec: z.number().optional(),
    verifier_sec: z.number(),
    steps: z.array(z.object({ agent_sec: z.number(), verifier_sec: z.number() })).optional(),
  }),
  /** Settled at admission, so that a trial keeps its mode through an upgrade. */
  login_shell: z.boolean().default(false),
  /** When the trial, or its group, was submitted. */
  queued_at: z.number().optional(),
  /** Set if the agent is a program. */
  program: heldProgramSchema.optional(),
  pool: poolSchema,
  secret: z.string(),
});
export type LeaseData = z.output<typeof leaseSchema>;

/** A slot in use: a folder that holds what the host knows of the trial until the slot is released. */
export class Lease {
  readonly fence: Fence;
  readonly outcomes: Outcomes;
  readonly markers: Markers;
  readonly spool: Spool;

  constructor(
    private readonly folder: Folder,
    readonly data: LeaseData,
  ) {
    this.fence = new Fence(folder);
    this.outcomes = new Outcomes(folder);
    this.markers = new Markers(folder);
    this.spool = new Spool(folder);
  }

  get id(): string {
    return this.data.trial.id;
  }

  get name(): string {
    return basename(this.folder.dir);
  }

  get stay(): number {
    return this.data.stay ?? 0;
  }

  get taskStep(): number {
    return this.folder.taskStep;
  }

  /** The same lease, for work on one of the task's steps. */
  at(taskStep: number): Lease {
    return new Lease(this.folder.at(taskStep), this.data);
  }

  /** The name of a phase, such that no other task step has it. */
  scoped(phase: string): string {
    return this.folder.scoped(phase);
  }

  commandId(label: string): string {
    return sha256(`${this.data.secret}/${this.folder.scoped('')}/${label}`).slice(0, 24);
  }

  openJournal(writer: Writer): Promise<Journal> {
    return Journal.open(this.folder, writer);
  }

  seedJournal(entries: Entry[]): Promise<void> {
    return seedJournal(this.folder, entries);
  }

  /** What all of the task's steps have recorded. */
  readJournal(): Entry[] {
    return readJournal(this.folder);
  }
}
