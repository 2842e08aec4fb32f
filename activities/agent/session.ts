import { blame, type TimeUp } from '../../core/blame';
import { agentMsIn, type Deadlines } from '../../core/deadlines';
import { TrialError } from '../../core/errors';
import type { StopReason } from '../../core/result';
import {
  entriesOf,
  messagesOf,
  turnAfter,
  type CommandRun,
  type Entry,
  type EntryData,
  type Message,
  type Reply,
} from '../../core/trajectory';
import type { Pauses } from '../../store/pauses';
import { untilAborted } from '../../system/shared-work';
import { WorkClock } from '../../system/work-clock';
import type { Policy, PolicyRequest, Refused, Unanswered } from '../policy/policy';
import { SandboxBrokenError, type Command, type Sandbox } from '../sandbox/sandbox';
import type { Attempt } from '../state/attempt';
import type { CallSite } from '../tools/invoke';
import { callsIn } from './actions';
import { callPolicy } from './call';
import { Captures, type CaptureParts } from './captures';

/** How much of a command's output the policy sees. */
export const OBSERVATION_BYTES = 10_000;
const STEP_ENDED = 'That part of the task has ended. The next one follows.';
const STOP_FOR = {
  too_long: 'context_overflow',
  over_budget: 'response_length',
  malformed_call: 'format_errors',
} as const;

/** Ends the agent loop. The work so far is verified. */
export class Stop extends Error {
  constructor(
    readonly reason: StopReason,
    /** From `blame`, where it was in question whose doing this is. */
    readonly evidence?: string,
  ) {
    super(reason);
  }
}

/** The trial's deadline, not the agent's own limit, ended the loop. */
export class Cutoff extends Error {}

export interface CommandOptions extends Omit<Command, 'id' | 'script' | 'signal'> {
  /** What the shell runs, where that is not the command itself. */
  script?: string;
  /** Whether a missing `cwd` only fails the command. */
  mayLackCwd?: boolean;
}

export interface SessionParts extends CaptureParts {
  /** The trial's, by which a pause finds it. */
  labels: Record<string, string>;
  sandbox: Sandbox;
  pauses: Pauses;
  limits: Deadlines;
  user: string | undefined;
  /** The request's variables, and what keeps its secrets out of a text. */
  env: Record<string, string>;
  hide: (text: string) => string;
  /** Whether the policy is out of sight, so that its commands are its turns. */
  actsByCommand: boolean;
}

/** Everything that an agent can do. Each action happens once, however often the loop is resumed, and is charged to the agent's clock. */
export class Session {
  /** Turns are counted through all of a task's steps. */
  turn: number;
  /** What a login shell adds for the agent's user. */
  loginEnv: Record<string, string> | null = null;
  readonly captures: Captures;
  private unrecordedMs = 0;

  constructor(private readonly parts: SessionParts) {
    this.turn = turnAfter(parts.journal.earlier);
    this.captures = new Captures(parts, () => ({
      toCutoffMs: this.cutoffAt - Date.now(),
      ownMs: this.ownTimeLeftMs(),
    }));
  }

  get sandbox(): Sandbox {
    return this.parts.sandbox;
  }

  /** Whether the policy has replied, in this attempt or an earlier one. */
  get hasActed(): boolean {
    const { journal, actsByCommand } = this.parts;
    return this.turn > 0 || journal.has('reply') || (actsByCommand && journal.has('order'));
  }

  get context(): Attempt {
    return this.parts.context;
  }

  get user(): string | undefined {
    return this.parts.user;
  }

  get env(): Record<string, string> {
    return this.parts.env;
  }

  get hide(): (text: string) => string {
    return this.parts.hide;
  }

  /** When the trial's deadline ends the agent, whatever its own clock says. */
  get cutoffAt(): number {
    return this.parts.limits.agent_cutoff_at;
  }

  /** Of all the task's steps. */
  get entries(): Entry[] {
    return this.parts.journal.entries;
  }

  get replies(): Reply[] {
    return entriesOf(this.parts.journal.entries, 'reply').map((entry) => entry.data);
  }

  /** The agent's time so far. */
  get elapsedMs(): number {
    return this.parts.journal.elapsedMs + this.unrecordedMs;
  }

  /**
   * Starts the conversation with `opening`. In a task's later step it goes on instead, with only the last of them, the instruction,
   * because a trial is trained on as one sequence of tokens.
   */
  open(opening: Message[]): Promise<void> {
    const earlier = messagesOf(this.parts.journal.earlier);
    const last = earlier.at(-1);
    if (!last) return this.say(opening);
    // An endpoint refuses a call that has no answer.
    const unanswered = last.role === 'assistant' ? callsIn(last) : [];
    return this.say([
      ...unanswered.map(({ callId }) => ({ role: 'tool', tool_call_id: callId, content: STEP_ENDED })),
      ...opening.slice(-1),
    ]);
  }

  async say(messages: Message[]): Promise<void> {
    await this.parts.journal.next('messages', this.turn, () => Promise.resolve({ data: messages }));
  }

  ask(policy: Policy, request: Pick<PolicyRequest, 'tools' | 'maxTokens'>): Promise<Reply> {
    const { context, journal, checkpointer } = this.parts;
    if (request.tools && this.replies.length === 0) context.markers.keepOfferedTools(request.tools);
    checkpointer?.assertPrompted(policy, request.tools, journal.has('reply'));
    return this.captures.checkpointDuring(this.turn, () =>
      journal.next('reply', this.turn, async () => {
        const answer = await this.sample(policy, {
          ...request,
          messages: messagesOf(journal.entries),
          replies: this.replies,
          mayHaveBeenSent: journal.isResuming,
          signal: context.signal,
        });
        if ('refused' in answer) throw this.refusal(answer);
        return { data: answer.reply, elapsedMs: answer.elapsedMs };
      }),
    );
  }

  /** One call of the policy, which the caller must record. `onHold` hears that a pause or an outage keeps it waiting. */
  async sample(
    policy: Policy,
    request: Omit<PolicyRequest, 'turn' | 'beforeCall'>,
    onHold?: () => void,
  ): Promise<{ reply: Reply; elapsedMs: number } | Refused> {
    const { context, sandbox, pauses, labels } = this.parts;
    const answer = await callPolicy(
      policy,
      { ...request, turn: this.turn },
      {
        ...{ context, pauses, labels, onHold },
        whilePaused: () => this.timeLeftMs(),
        ready: async () => {
          await untilAborted(context.wanted(), request.signal);
          await sandbox.assertAlive();
        },
        timeLeftMs: (spentMs) => Math.min(this.timeLeftMs(), this.ownTimeLeftMs() - spentMs),
      },
    );
    if ('reply' in answer) context.noteReply(answer.reply.usage, answer.elapsedMs);
    if ('stop' in answer) throw new Stop(answer.stop);
    if ('silentMs' in answer) throw await this.silence(answer);
    return answer;
  }

  /** For an agent that outlives its worker and is not replayed. Gives what this step of the task has recorded so far. */
  catchUp(): Entry[] {
    const { journal, actsByCommand } = this.parts;
    journal.catchUp();
    const turns = actsByCommand ? ['command', 'tool'] : ['reply'];
    this.turn = (journal.entries.findLast(({ type }) => turns.includes(type))?.turn ?? -1) + 1;
    return journal.entries.slice(journal.earlier.length);
  }

  /** Charges a program's own time. It is journalled with its next request, or its exit. */
  spend(ms: number): void {
    this.unrecordedMs += ms;
  }

  /** Gives what to charge for an action that begins now. Time that overlapping actions share is charged once. */
  meter(): (tookMs: number) => number {
    const before = this.elapsedMs;
    return (tookMs) => Math.max(before + tookMs - this.elapsedMs, 0);
  }

  /** After `catchUp`. Without `elapsedMs`, the entry takes the time that was spent. */
  async record<T extends Entry['type']>(
    type: T,
    turn: number,
    data: EntryData[T],
    elapsedMs?: number,
  ): Promise<void> {
    const spentMs = elapsedMs === undefined ? this.unrecordedMs : 0;
    await this.parts.journal.next(type, turn, () =>
      Promise.resolve({ data, elapsedMs: elapsedMs ?? spentMs }),
    );
    this.unrecordedMs -= spentMs;
  }

  /** `label` tells the commands of one turn apart. */
  run(label: string, command: string, options: CommandOptions): Promise<CommandRun> {
    const { journal } = this.parts;
    return journal.next('command', this.turn, () =>
      this.perform(`${this.turn}/${label}`, command, options, journal.isResuming),
    );
  }

  /** One command, once for each `label`. The caller must record it. */
  async perform(
    label: string,
    command: string,
    options: CommandOptions,
    mayHaveBegun: boolean,
  ): Promise<{ data: CommandRun; elapsedMs: number }> {
    this.context.report({ turn: this.turn, doing: 'command', command });
    const timeoutMs = this.allowedMs(options.timeoutMs, mayHaveBegun);
    const clock = new WorkClock(this.sandbox.isStalled);
    const { durationMs, run } = await this.exec(label, command, {
      maxOutputBytes: OBSERVATION_BYTES,
      ...options,
      timeoutMs,
    }).finally(() => clock.stop());
    return { data: run, elapsedMs: clock.orLonger(durationMs) };
  }

  /** The turn's tool call number `index`. `prepare` gives the call, and its own time is not charged to the agent. Nor is a service's. */
  call(
    index: number,
    summary: string,
    { limitMs, isService }: { limitMs: number; isService: boolean },
    prepare: (signal: AbortSignal) => Promise<(site: CallSite) => Promise<EntryData['tool']>>,
  ): Promise<EntryData['tool']> {
    const { context, journal } = this.parts;
    return journal.next('tool', this.turn, async () => {
      context.report({ turn: this.turn, doing: 'command', command: summary });
      const call = await prepare(context.signal);
      const allowedMs = this.allowedMs(limitMs, journal.isResuming);
      const timeoutMs = isService ? Math.min(limitMs, this.cutoffAt - Date.now()) : allowedMs;
      let longestMs = 0;
      const exec: CallSite['exec'] = async (label, script, options) => {
        context.assertCurrent();
        const { durationMs, run } = await this.exec(`${this.turn}/${index}/${label}`, script, options);
        longestMs = Math.max(longestMs, durationMs);
        return run;
      };
      const clock = new WorkClock(this.sandbox.isStalled);
      const data = await call({
        context,
        id: `${this.turn}-${index}`,
        timeoutMs,
        isStalled: this.sandbox.isStalled,
        exec,
      }).finally(() => clock.stop());
      return { data, elapsedMs: isService ? longestMs : clock.orLonger(longestMs) };
    });
  }

  /** Throws if no time is left. */
  timeLeftMs(): number {
    const left = this.rawTimeLeftMs();
    if (left < 10) throw this.outOfTime();
    return left;
  }

  private allowedMs(limitMs: number, mayHaveBegun: boolean): number {
    // An earlier attempt may have started the action, and then its outcome counts even if time has run out since.
    return Math.min(limitMs, mayHaveBegun ? Math.max(this.rawTimeLeftMs(), 1) : this.timeLeftMs());
  }

  private async exec(
    label: string,
    command: string,
    options: CommandOptions,
  ): Promise<{ run: CommandRun; durationMs: number }> {
    const { context, sandbox, env, hide } = this.parts;
    const user = options.user ?? this.user;
    const { output, stderr, returncode, timedOut, outOfMemory, durationMs, lacksCwd } = await sandbox.run({
      ...options,
      id: context.commandId(label),
      script: options.script ?? command,
      env: { ...(user === this.user && this.loginEnv), ...env, ...options.env },
      user,
      signal: context.signal,
    });
    // No later command could start either, not even the one that submits.
    if (lacksCwd && !options.mayLackCwd)
      throw new SandboxBrokenError('its working directory is gone, or closed to the agent', true);
    return {
      run: {
        command,
        output: hide(output),
        ...(stderr !== undefined && { stderr: hide(stderr) }),
        returncode,
        timed_out: timedOut,
        out_of_memory: outOfMemory,
      },
      durationMs,
    };
  }

  private ownTimeLeftMs(): number {
    const { limits, journal, context } = this.parts;
    return agentMsIn(limits, context.taskStep, journal.earlierMs) - this.elapsedMs;
  }

  rawTimeLeftMs(): number {
    return Math.min(this.ownTimeLeftMs(), this.parts.limits.agent_cutoff_at - Date.now());
  }

  private isCutShort(): boolean {
    return this.ownTimeLeftMs() >= 10 && this.parts.limits.agent_cutoff_at - Date.now() < 100;
  }

  /** The ending for a request that was not served. */
  refusal({ refused: content, said }: Refused, hasActed = this.replies.length > 0): Error {
    const ruling = blame({ seen: 'refusal', hasActed, content });
    if (ruling.status === 'scored' && content) return new Stop(STOP_FOR[content], ruling.evidence);
    return new TrialError('policy_server', [said ?? [], ruling.evidence ?? []].flat().join(' '));
  }

  private async silence(call: Unanswered): Promise<Error> {
    // The deadline has no time to spare for a probe.
    if (this.isCutShort()) return this.outOfTime();
    const took = entriesOf(this.parts.journal.entries, 'reply').map((entry) => entry.elapsed_ms);
    const unanswered = {
      forMs: call.silentMs,
      slowestMs: took.length > 0 ? Math.max(...took) : null,
      endpointAnswers: await call.endpointAnswers(),
    };
    return this.outOfTime({ isCutShort: false, unanswered });
  }

  private outOfTime(facts: Omit<TimeUp, 'seen'> = { isCutShort: this.isCutShort() }): Error {
    const ruling = blame({ seen: 'time_up', ...facts });
    if (ruling.status === 'scored') return new Stop('agent_timeout', ruling.evidence);
    return ruling.kind === 'deadline' ? new Cutoff() : new TrialError(ruling.kind, ruling.evidence);
  }
}
