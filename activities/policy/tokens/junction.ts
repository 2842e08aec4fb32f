import { randomBytes } from 'node:crypto';
import type { Message } from '../../../core/trajectory';
import type { ChatTemplate } from './chat-template';
import type { Vocabulary } from './vocabulary';

export interface CallName {
  id: string;
  name: string;
}

// Random, so that no observation can hold it.
const REPLY = `reply${randomBytes(12).toString('hex')}`;
const PROBE = 'StandInObservation';
const TASK: Message = { role: 'user', content: 'StandInTask' };
const SYSTEM: Message = { role: 'system', content: 'StandInSystem' };
const CALL: CallName = { id: 'call00000', name: 'probe' };
const EARLIER: CallName = { ...CALL, id: 'call11111' };
/** DeepSeek V3's templates write it only once in a conversation, though they close the results each time. We always write it. */
const RESULTS_OPENER = '<｜tool▁outputs▁begin｜>';
const TOOLS = [
  {
    type: 'function',
    function: {
      name: CALL.name,
      description: 'A probe.',
      parameters: {
        type: 'object',
        properties: { text: { type: 'string', description: 'Text.' } },
        required: ['text'],
      },
    },
  },
];

/**
 * What a template writes between one reply and the next.
 *
 * It renders a stand-in conversation and cuts at the stop token after the stand-in reply. Subtracting a shorter
 * rendering would not do: many templates rewrite a reply (dropping its reasoning) once something follows it.
 */
export class Junction {
  /** False where, as in GLM, a reply has no ending of its own and stops at the next message's opener. */
  readonly closesReplies: boolean;
  /** What a reply without calls has between its text and its stop token, such as Cohere's <|END_RESPONSE|>. */
  readonly closing: string;
  /** The stop tokens, and any that takes their place once a reply is past, as Harmony's <|end|> does for <|return|>. */
  private readonly endings: number[];

  constructor(
    private readonly template: ChatTemplate,
    private readonly vocabulary: Vocabulary,
    private readonly stopIds: number[],
  ) {
    const last = this.afterReply(template.render([TASK, standIn([])], undefined, false));
    const stop = vocabulary.find(last).find(({ id }) => stopIds.includes(id));
    const [past] = vocabulary.find(this.afterReply(template.render([TASK, standIn([]), TASK])));
    this.closesReplies = stop !== undefined;
    this.closing = last.slice(0, stop?.index ?? 0).trim();
    this.endings = stop?.index === 0 && past?.index === 0 ? [...stopIds, past.id] : stopIds;
  }

  /** From the token that ends a reply, through `observations`, to where the next reply begins. */
  text(observations: Message[], calls: CallName[]): string {
    const render = (made: CallName[]): string =>
      this.cut(this.template.render([TASK, standIn(made), ...observations]));
    if (!observations.some(({ role }) => role === 'tool')) return render([]);
    // A model may make calls that its template refuses: a second one for Llama, or an odd name for DeepSeek.
    for (const made of calls.length > 0 ? [calls, calls.slice(0, 1)] : []) {
      try {
        return render(made);
      } catch {
        continue;
      }
    }
    return render([CALL]);
  }

  /** What the next reply follows, after a message in this role. */
  after(role: 'user' | 'tool'): string {
    return this.text([observationBy(role)], []);
  }

  /** Throws, with the reason, unless observations in this role can be appended without knowing the history. */
  check(role: 'user' | 'tool'): void {
    const calls = role === 'tool' ? [CALL] : [];
    const observation = observationBy(role);
    const turn = [standIn(calls), observation];
    const earlier = [standIn(calls.map(() => EARLIER)), observationBy(role, EARLIER)];
    const rendered = this.template.render([TASK, ...turn]);
    if (!rendered.includes(PROBE)) throw new Error(`it leaves out ${role} messages`);
    const expected = this.text([observation], calls);
    const closing = this.afterReply(rendered).slice(0, -expected.length);
    if (!expected.includes(PROBE)) throw this.noStop();
    if (role === 'user' && closing.trim() !== this.closing)
      throw new Error(`it writes ${JSON.stringify(closing)} between a reply and its stop token`);

    for (const opening of [[TASK], [SYSTEM, TASK]]) {
      for (const tools of [undefined, TOOLS]) {
        const first = this.opening(opening, tools);
        if (first === undefined) continue;
        const later = this.template.render([...opening, ...earlier, ...turn], tools);
        if (!later.startsWith(first))
          throw new Error('it rewrites the opening messages as the conversation grows');
        if (
          ![RESULTS_OPENER, '', '\n'].some(
            (opener) => expected.replace(RESULTS_OPENER, opener) === this.cut(later),
          )
        )
          throw new Error(`how it writes a ${role} message depends on what came before`);
      }
    }
  }

  /** The rendering up to the task's text. Undefined if the template takes no system message, or no tools. */
  private opening(messages: Message[], tools: object[] | undefined): string | undefined {
    try {
      const rendered = this.template.render(messages, tools);
      return rendered.slice(0, rendered.lastIndexOf(String(TASK.content)));
    } catch {
      return undefined;
    }
  }

  private cut(rendered: string): string {
    const rest = this.afterReply(rendered);
    const ending = this.vocabulary.find(rest).find(({ id }) => this.endings.includes(id));
    if (!ending) throw this.noStop();
    return rest.slice(ending.index);
  }

  private afterReply(rendered: string): string {
    const index = rendered.lastIndexOf(REPLY);
    if (index < 0) throw new Error('it leaves out replies');
    return rendered.slice(index + REPLY.length);
  }

  private noStop(): Error {
    const stops = this.stopIds.map((id) => this.vocabulary.decode([id])).join(', ') || 'none';
    return new Error(
      `it does not end a past reply with a stop token (eos_token_id in generation_config.json: ${stops})`,
    );
  }
}

const observationBy = (role: 'user' | 'tool', { id } = CALL): Message => ({
  role,
  content: PROBE,
  ...(role === 'tool' && { tool_call_id: id }),
});

/** The marker is in the arguments too, because some templates drop the text of a reply that calls tools. */
function standIn(calls: CallName[]): Message {
  const toolCalls = calls.map(({ id, name }) => ({
    id,
    type: 'function',
    function: { name, arguments: { text: REPLY } },
  }));
  return { role: 'assistant', content: REPLY, ...(calls.length > 0 && { tool_calls: toolCalls }) };
}
