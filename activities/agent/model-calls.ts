/** Serves the model calls of a program or an external agent through the session, so that its limits, pauses, blame and records apply. */
import { setTimeout as sleep } from 'node:timers/promises';
import pLimit from 'p-limit';
import { agentLimits } from '../../core/agent-config';
import { clip, InputError, TrialError } from '../../core/errors';
import { parseJson } from '../../core/parse';
import type { TrialSpec } from '../../core/request';
import type { StopReason } from '../../core/result';
import type { Node } from '../../core/sequences';
import { entriesOf, type EntryData, type Reply } from '../../core/trajectory';
import type { Policy, Refused } from '../policy/policy';
import { Conversations, supersedes } from '../relay/conversations';
import { DIALECTS } from '../relay/dialects';
import type { Asked, Problem } from '../relay/dialects/dialect';
import type { Answer, Call } from '../relay/protocol';
import type { ProgramClock } from './program-clock';
import { Stop, type Session } from './session';
import { tokensLeft } from './turn';

type Request = EntryData['request'];
type Sampled = { reply: Reply; elapsedMs: number };

/** A program that meets this many refusals with no reply between them is getting nowhere. */
const MAX_REFUSALS = 12;
/** A call that reaches the worker later than this has waited for one. */
const PROMPT_MS = 1000;
/** For the counts that programs ask for and nobody trains on. */
const BYTES_PER_TOKEN = 4;

const json = (status: number, body: object): Answer => ({ status, body: JSON.stringify(body) });

export class ModelCalls {
  /** How the run ends if the program exits now. */
  ending: StopReason = 'submitted';
  /** Why the latest call was refused, if it was. */
  refusedBecause: string | undefined;
  /** When the program last heard from us. */
  answeredAt: number | undefined;
  /** For each call that this attempt has seen, whether trialflow or the endpoint has kept it waiting. */
  private readonly held = new Map<string, boolean>();
  readonly underWay = new Map<string, Promise<Answer>>();
  private readonly conversations: Conversations;
  /** For whatever writes to the journal. */
  readonly inOrder = pLimit(1);
  /** Those that have one of the turns that are left. */
  private readonly sampling = new Map<Request, Promise<unknown>>();
  private refusals = 0;

  constructor(
    private readonly session: Session,
    private readonly policy: Policy,
    private readonly spec: TrialSpec,
    private readonly clock: Pick<ProgramClock, 'during'>,
    private readonly signal: AbortSignal,
  ) {
    this.conversations = new Conversations(session.entries, session.context.commandId('calls').slice(0, 8));
  }

  /** Whether the policy has had its chance. A title is none, for a program that goes on to offer tools. */
  get hasActed(): boolean {
    const { entries, hasActed } = this.session;
    const requests = entriesOf(entries, 'request').map(({ data }) => data);
    const offers = requests.filter(({ tools }) => tools);
    const isUnderWay =
      requests.some(({ after }) => after !== null) || offers.some(({ id }) => this.conversations.replyTo(id));
    return hasActed && (offers.length === 0 || isUnderWay);
  }

  get wasAsked(): boolean {
    return this.held.size > 0 || this.session.entries.some(({ type }) => type === 'request');
  }

  /** Only a worker's absence, which is known outside the sandbox, lends weight to what the relay says of a wait. */
  private get isJustBack(): boolean {
    return this.session.context.attempt > 1 && this.answeredAt === undefined;
  }

  /** Whether we kept one of these calls waiting. One that is still being sampled shows that by how it ends. */
  async heldAny(ids: string[]): Promise<boolean> {
    // Neither a call nor its answer passes while the way to the sandbox is cut.
    if (ids.length > 0 && this.session.sandbox.wasJustCutOff()) return true;
    const wasHeld = (id: string): boolean => this.held.get(id) ?? this.isJustBack;
    while (!ids.some(wasHeld) && ids.some((id) => this.underWay.has(id)))
      await sleep(50, undefined, { signal: this.signal });
    return ids.some(wasHeld);
  }

  /** Throws what ends the agent's loop. The program hears only of what is wrong with its own request. */
  answer(call: Omit<Call, 'type' | 'bytes'>): Promise<Answer> {
    const answer = this.route(call).finally(() => {
      this.underWay.delete(call.id);
      this.answeredAt = Date.now();
    });
    this.underWay.set(call.id, answer);
    return answer;
  }

  private async route({ id, path, headers, body, waited_ms }: Omit<Call, 'type' | 'bytes'>): Promise<Answer> {
    const model = this.spec.policy?.model ?? 'policy';
    const dialect = DIALECTS.get(path);
    if (path === '/models') return json(200, { object: 'list', data: [{ id: model, object: 'model' }] });
    if (path === '/messages/count_tokens')
      return json(200, { input_tokens: Math.ceil(body.length / BYTES_PER_TOKEN) });
    this.held.set(id, this.isJustBack && waited_ms > PROMPT_MS);
    this.refusedBecause = undefined;
    if (!dialect) {
      this.refusedBecause = `It does not serve ${clip(path, 100)}.`;
      const message = `There is no such path. These are served under /v1: ${[...DIALECTS.keys()].join(', ')}.`;
      return json(404, { type: 'error', error: { type: 'not_found_error', message } });
    }
    const refuse = (problem: Problem, streamed = false): Answer => {
      if ('message' in problem) this.refusedBecause = clip(problem.message, 300);
      const refusal = dialect.refuse(problem, id);
      return { ...json(400, refusal.body), late: streamed ? refusal.event : undefined };
    };

    let asked: Asked | undefined, placed: Request;
    try {
      asked = dialect.read(parseJson(this.session.hide(body.toString()), 'The request'));
      placed = this.conversations.place(id, asked, headers);
    } catch (error) {
      if (error instanceof RangeError) return refuse({ message: 'The request is nested too deeply.' });
      if (!(error instanceof InputError)) throw error;
      return refuse({ message: error.message }, asked?.streamed);
    }
    const outcome = this.conversations.replyTo(id) ?? (await this.clock.during(() => this.serve(placed)));
    if (!('reply' in outcome)) return refuse(outcome, asked.streamed);
    return {
      status: 200,
      streamed: asked.streamed,
      body: asked.write({ ...this.conversations.told(outcome), id, model }),
    };
  }

  private async serve(placed: Request): Promise<Node | Problem> {
    const { session, sampling } = this;
    const earlier = entriesOf(session.entries, 'request').findLast(({ data }) => data.id === placed.id)?.data;
    const request = earlier ?? (await this.admit(placed));
    while (session.turn + sampling.size >= agentLimits(this.spec).max_turns) {
      if (sampling.size === 0) throw new Stop('max_turns');
      await Promise.race(sampling.values());
    }
    const turn = this.takeTurn(request, earlier !== undefined).finally(() => sampling.delete(request));
    sampling.set(request, turn);
    return turn;
  }

  /** The call under way whose reply the endpoint will record. */
  private get recording(): Request | undefined {
    const requests = entriesOf(this.session.entries, 'request').map(({ data }) => data);
    return requests.find(({ id, aside }) => !aside && this.underWay.has(id));
  }

  private async admit(request: Request): Promise<Request> {
    const recordsOne = (await this.policy.recordsOneConversation?.(this.signal)) ?? false;
    for (;;) {
      const admitted = await this.inOrder(async () => {
        const rival = recordsOne ? this.recording : undefined;
        // A title that is asked for alongside the first turn would otherwise keep the record for good.
        if (rival && !rival.tools && request.tools && supersedes(request, rival)) return { rival };
        const aside = recordsOne && (rival !== undefined || !this.conversations.extendsRecord(request));
        return this.record({ ...request, ...(aside && { aside }) });
      });
      if (!('rival' in admitted)) return admitted;
      await this.underWay.get(admitted.rival.id);
    }
  }

  /** The program's tools have run since its last call, so this is the moment for a snapshot. */
  private async record(request: Request): Promise<Request> {
    const { session } = this;
    this.signal.throwIfAborted();
    if (this.spec.credit && session.turn > 0) {
      // Changes go to the turn that the request answers. Where conversations overlap, they go to the latest.
      const last = entriesOf(session.entries, 'snapshot').at(-1)?.turn ?? -1;
      await session.captures.snapshot(
        Math.max(request.after ?? session.turn - 1, last),
        `entry-${session.entries.length}`,
      );
    }
    await session.record('request', session.turn, request);
    return request;
  }

  private async takeTurn(request: Request, mayHaveBeenSent: boolean): Promise<Node | Problem> {
    const { session } = this;
    const charge = session.meter();
    const outcome = await this.sample(request, mayHaveBeenSent);
    if (!('reply' in outcome)) {
      this.ending = 'overflow' in outcome ? 'context_overflow' : this.ending;
      if (++this.refusals > MAX_REFUSALS)
        throw new Stop(this.ending === 'submitted' ? 'format_errors' : this.ending);
      return outcome;
    }
    return this.inOrder(async () => {
      this.signal.throwIfAborted();
      const reply = { ...outcome.reply, to: request.id };
      await session.record('reply', session.turn, reply, charge(outcome.elapsedMs));
      // In one step with the count of turns, or the limit would count this one twice.
      this.sampling.delete(request);
      const isSpent =
        reply.cut_off &&
        tokensLeft([...this.conversations.conversationOf(request).replies, reply], this.spec.limits) <= 0;
      [this.refusals, this.ending] = [0, isSpent ? 'response_length' : 'submitted'];
      return this.conversations.add(session.turn++, request, reply);
    });
  }

  private async sample(request: Request, mayHaveBeenSent: boolean): Promise<Sampled | Problem> {
    const { session, conversations, signal } = this;
    const conversation = conversations.conversationOf(request);
    const maxTokens = tokensLeft(conversation.replies, this.spec.limits);
    if (maxTokens <= 0) throw new Stop('response_length');
    const ask = (): Promise<Sampled | Refused> =>
      session.sample(
        this.policy,
        { ...conversation, maxTokens, mayHaveBeenSent, aside: request.aside, signal },
        () => this.held.set(request.id, true),
      );

    // The policy can call the relay itself, with any tools and roles, and that must not void its trial.
    // But a conversation that cannot go on is the template's or the endpoint's limit, and no reward.
    const mayBeOwnFault = request.after === null && this.hasActed;
    let answer: Sampled | Refused;
    try {
      answer = await ask();
    } catch (error) {
      const isTemplates =
        error instanceof InputError || (error instanceof TrialError && error.kind === 'task');
      if (isTemplates && mayBeOwnFault) return { message: error.message };
      throw error;
    }
    if (
      'refused' in answer &&
      answer.refused === undefined &&
      mayBeOwnFault &&
      (await this.takesFirstRequest())
    ) {
      answer = await ask();
      if ('refused' in answer && answer.refused === undefined && (await this.takesFirstRequest()))
        return { message: "The model's endpoint refuses this request's messages or tools." };
    }
    if ('reply' in answer) return answer;
    if (answer.refused !== 'too_long' || !this.hasActed) throw session.refusal(answer, this.hasActed);

    const { prompt_tokens = 0, completion_tokens = 0 } = conversation.replies.at(-1)?.usage ?? {};
    const tokens =
      prompt_tokens + completion_tokens + Math.ceil(JSON.stringify(request).length / BYTES_PER_TOKEN);
    const most = this.spec.policy?.context_length ?? tokens - 1;
    return { overflow: [Math.max(tokens, most + 1), most] };
  }

  /** Whether the endpoint still serves what it served before, which shows a refusal to be about the request. */
  private async takesFirstRequest(): Promise<boolean> {
    const { session, conversations, signal } = this;
    const served = entriesOf(session.entries, 'request').filter(({ data }) => conversations.replyTo(data.id));
    const first = (served.find(({ data }) => data.tools) ?? served[0])?.data;
    if (!first) return false;
    const control = {
      ...conversations.conversationOf(first),
      maxTokens: 1,
      mayHaveBeenSent: false,
      aside: true,
      signal,
    };
    return 'reply' in (await session.sample(this.policy, control));
  }
}
