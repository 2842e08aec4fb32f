import { setTimeout as sleep } from 'node:timers/promises';
import type { Checkpoint, Layer, Position, Prompting } from '../../core/checkpoints';
import { HOUSEKEEPING_MS } from '../../core/deadlines';
import { digestOf } from '../../core/digest';
import { clip, messageOf, TrialError } from '../../core/errors';
import type { AgentEnd, StepFindings } from '../../core/outcome';
import { CHECKPOINT_DEFAULTS, type TrialSpec } from '../../core/request';
import { entriesOf, turnAfter, type Entry } from '../../core/trajectory';
import { SandboxLostError, type Sandbox } from '../sandbox/sandbox';
import type { Attempt } from '../state/attempt';
import type { Carry, Spool } from '../state/spool';
import { removeUnder, Scripts, SnapshotTimeout } from '../workspace/scripts';
import { captureLayer, captureStart } from './capture';
import { SandboxFiles, TooLargeError } from './files';

/** How often a turn that is not due looks whether its host is being drained. */
const LOOK_MS = 250;
/** The longest that a turn waits to be moved, in case the store is down. */
const HOLD_MS = 10_000;
/** After this many in a row, the trial waits for no more captures. */
const MAX_TIMEOUTS = 2;

export interface CheckpointerParts {
  context: Attempt;
  spec: TrialSpec;
  spool: Spool;
  /** Folders of trialflow's own in the sandbox that are kept too. */
  stateFolders: string[];
  /** What the task's earlier steps came to. */
  steps: StepFindings[];
  /** Hears that the spool has something new. */
  upload: () => void;
  /** Whether the host wants its trials to move. */
  isLeaving: () => boolean;
}

/** Where the agent stands. */
export interface Moment {
  turn: number;
  /** Of all the task's steps. */
  entries: Entry[];
  sandbox: Sandbox;
  signal: AbortSignal;
  /** The time that a capture may take. */
  spareMs: () => number;
}

type Taken = Pick<Position, 'state' | 'why' | 'bytes'> & { layer?: Layer; carried?: Partial<Carry> };

const failed = (why: string, carried?: Partial<Carry>): Taken => ({
  state: 'failed',
  why,
  bytes: 0,
  carried,
});

/** Takes the checkpoints of one run of an agent. Whatever goes wrong with one costs only that checkpoint. */
export class Checkpointer {
  private carry: Carry | undefined;
  private prompting: Prompting | undefined;
  private isPromptingChecked = false;
  private taking?: Promise<void>;
  private readonly settings: typeof CHECKPOINT_DEFAULTS;

  constructor(private readonly parts: CheckpointerParts) {
    this.carry = parts.spool.latest?.carry;
    this.prompting = this.carry?.prompting;
    this.settings = { ...CHECKPOINT_DEFAULTS, ...parts.spec.checkpoints };
    parts.upload();
  }

  /** A restored trial must be prompted as it was before, or its tokens would not follow from the inherited ones. */
  assertPrompted(
    policy: { tokenizerDigest?(): string },
    tools: object[] | undefined,
    hasReplies: boolean,
  ): void {
    if (this.isPromptingChecked) return;
    const prompting = { tools: digestOf(tools ?? null), tokenizer: policy.tokenizerDigest?.() };
    const before = this.prompting ?? prompting;
    if (before.tools !== prompting.tools)
      throw new TrialError(
        'task',
        "This host offers other tools than the checkpoint's. Give both hosts the same --tools.",
      );
    if (hasReplies && (before.tokenizer ?? prompting.tokenizer) !== prompting.tokenizer)
      throw new TrialError(
        'task',
        "The policy's tokenizer or chat template is not the checkpoint's, so it cannot go on from those tokens. Set policy.tokenizer and policy.template_options as they were.",
      );
    [this.prompting, this.isPromptingChecked] = [prompting, true];
  }

  /**
   * Takes the turn's checkpoint, if it is due, while `sampling` runs. Gives that, and how long the capture outlasted it.
   * If an earlier attempt has sampled a turn that was not due, its command may have begun.
   */
  async during<T>(
    moment: Moment & { isSampled: boolean },
    sampling: () => Promise<T>,
  ): Promise<{ value: T; waitedMs: number }> {
    const { last } = this.carry ?? {};
    const { turn } = moment;
    const step = this.parts.context.taskStep;
    if (!this.parts.spec.checkpoints || (last && (last.step - step || last.turn - turn) >= 0))
      return { value: await sampling(), waitedMs: 0 };

    const entries = [...moment.entries];
    const isDue = last?.step !== step || turn % this.settings.every_turns === 0;
    let taking: Promise<void> | undefined;
    const look = (): void => {
      if (isDue || (!moment.isSampled && this.parts.isLeaving()))
        taking ??= this.taking = this.atTurn({ ...moment, entries });
    };
    const timer = setInterval(look, LOOK_MS);
    // The request goes out first.
    const sampled = sampling().finally(() => clearInterval(timer));
    look();
    const endedAt = await sampled.then(Date.now, Date.now);
    await taking;
    await this.holdForMove(moment);
    return { value: await sampled, waitedMs: Date.now() - endedAt };
  }

  /** After the journal has the agent's end. If the sandbox is lost by now, nothing has come of that end, and it throws. */
  async atEnd(
    { broken }: AgentEnd,
    { open, ...moment }: Omit<Moment, 'sandbox' | 'turn'> & { open: () => Promise<Sandbox> },
  ): Promise<void> {
    const { spec, context } = this.parts;
    if (!spec.checkpoints || (this.carry?.last.end && this.carry.last.step >= context.taskStep)) return;
    const turn = turnAfter(moment.entries);
    const taken: Taken =
      broken?.usable === false
        ? { state: 'spent', why: `the sandbox broke: ${broken.detail}`, bytes: 0 }
        : await open()
            .then((sandbox) => this.take({ ...moment, turn, sandbox }))
            .catch((error: unknown) => {
              if (error instanceof SandboxLostError && !broken) throw error;
              return this.failure(error);
            });
    await this.keep(taken, { turn, end: true }, moment.entries);
  }

  /** Frees the room that checkpoints take in the sandbox, for good. */
  giveUp(sandbox: Sandbox): Promise<void> {
    return removeUnder(
      new Scripts(sandbox, this.parts.context),
      () => this.taking,
      (scripts) => new SandboxFiles(scripts).giveUp().catch(() => undefined),
    );
  }

  /** A trial moves only while its turn's checkpoint is stored. With quick sampling, its command would always come first. */
  private async holdForMove({ turn, signal, spareMs }: Moment): Promise<void> {
    const { last } = this.carry ?? {};
    if (last?.turn !== turn || last.state !== 'exact') return;
    const endsAt = Date.now() + Math.min(HOLD_MS, spareMs());
    while (this.parts.isLeaving() && !signal.aborted && Date.now() < endsAt) await sleep(LOOK_MS);
  }

  private async atTurn(moment: Moment): Promise<void> {
    const taken = await this.take(moment).catch((error: unknown) => this.failure(error));
    if (!moment.signal.aborted) await this.keep(taken, { turn: moment.turn, end: false }, moment.entries);
  }

  private async take({ sandbox, signal, spareMs }: Moment): Promise<Taken> {
    const { carry, parts } = this;
    if (carry?.given_up !== undefined) return failed(carry.given_up);
    const endsAt = Date.now() + Math.min(spareMs(), HOUSEKEEPING_MS.bulk);
    const files = new SandboxFiles(new Scripts(sandbox, { ...parts.context, signal }, { endsAt }));
    const survey = await files.survey(carry?.listing ?? 'start', parts.stateFolders);
    const limits = { maxBytes: this.settings.max_mb * 2 ** 20 - (carry?.bytes ?? 0), endsAt };
    const capture = carry ? captureLayer : captureStart;
    const { layer, bytes } = await capture(files, survey, parts.spool, limits).catch(
      async (error: unknown) => {
        // A stream that ends early does not say why. This throws if the sandbox has gone.
        if (!signal.aborted) await sandbox.readFile(`${sandbox.paths.state}/ready`, 1);
        throw error;
      },
    );

    const { signs } = survey.processes;
    const known = carry?.known ?? [...signs.keys()];
    const alive = [...signs].find(([id]) => !known.includes(id))?.[1];
    const changedServer = parts.context.markers.hasChangedServer
      ? "a call had changed one of the task's MCP servers"
      : undefined;
    const written = carry ? survey.records.filter(({ isNew }) => isNew) : [];
    const taint = carry?.taint ?? changedServer ?? survey.processes.services(known).clashWith(written);
    const why = alive ?? taint;
    const carried = { listing: survey.listing, known, taint, timeouts: 0 };
    return { state: why === undefined ? 'exact' : 'inexact', why, bytes, layer, carried };
  }

  /** The next capture makes up for it, from the last listing that worked. Without a first one there is none. */
  private failure(error: unknown): Taken {
    const why =
      error instanceof TooLargeError
        ? `the changed files would pass checkpoints.max_mb, which is ${this.settings.max_mb}`
        : clip(messageOf(error), 300);
    const timeouts = error instanceof SnapshotTimeout ? (this.carry?.timeouts ?? 0) + 1 : 0;
    const isFinal = !this.carry?.listing || timeouts >= MAX_TIMEOUTS;
    return failed(why, { timeouts, ...(isFinal && { given_up: why }) });
  }

  private async keep(
    { layer = {}, carried, ...taken }: Taken,
    place: Pick<Position, 'turn' | 'end'>,
    entries: Entry[],
  ): Promise<void> {
    const { context, spool, steps, upload } = this.parts;
    const { prompting, carry: before } = this;
    const carry: Carry = {
      ...{ known: [], timeouts: 0, ...before, ...carried },
      ...{ covered: entries.length, bytes: (before?.bytes ?? 0) + taken.bytes, prompting },
      last: { step: context.taskStep, ...place, ...taken },
    };
    const checkpoint: Checkpoint = {
      ...{ version: 1, entries: entries.slice(before?.covered), layer, steps, prompting },
      tools: entriesOf(entries, 'reply').length === 0 ? context.markers.offeredTools() : undefined,
    };
    try {
      context.assertCurrent();
      await spool.add({ carry, checkpoint });
    } catch {
      // The next one holds these entries and files too. If this attempt is over, its next step finds that.
      return;
    }
    this.carry = carry;
    upload();
  }
}
