import { z } from 'zod';
import { InputError, messageOf } from '../../../core/errors';
import type { ToolFormat } from '../../../core/request';
import type { Message } from '../../../core/trajectory';
import { callsOf, withKimiIds } from './call-ids';
import type { ChatTemplate } from './chat-template';
import type { ChatTokenizer } from './chat-tokenizer';
import { Junction } from './junction';
import { OPEN_REASONING, withThinkTags } from './reasoning';
import { parseObject } from './tool-arguments';
import { findCalls } from './tool-calls';
import type { Vocabulary } from './vocabulary';

const textParts = z.array(z.object({ type: z.literal('text'), text: z.string() }));

export class TemplateTokenizer implements ChatTokenizer {
  readonly toolFormat: ToolFormat | undefined;
  private readonly junction: Junction;
  /** Stop tokens that the template itself ends replies with, such as Llama's <|eot_id|> and <|eom_id|>. */
  private readonly closers: number[];
  /** The `<think>` that the generation prompt leaves open, if it does. */
  private readonly openReasoning: string;
  /** DeepSeek V3's templates leave it open after a user message, but not after tool results. */
  private readonly alwaysReasons: boolean;
  private toolsChecked = false;

  /** Throws, with the reason, if the template cannot be extended safely. */
  constructor(
    private readonly name: string,
    private readonly vocabulary: Vocabulary,
    private readonly template: ChatTemplate,
    readonly stopIds: number[],
  ) {
    this.toolFormat = template.toolFormat;
    this.junction = new Junction(template, vocabulary, stopIds);
    this.junction.check('user');
    const written = vocabulary.find(template.source).map(({ id }) => id);
    this.closers = this.junction.closesReplies ? stopIds.filter((id) => written.includes(id)) : [];
    this.openReasoning = OPEN_REASONING.exec(template.render([{ role: 'user', content: '.' }]))?.[0] ?? '';
    this.alwaysReasons = this.reasonsAfter('user') && this.reasonsAfter('tool');
    for (const id of new Set([...written, ...stopIds])) {
      const content = vocabulary.control(id)?.content;
      if (content && vocabulary.encode(vocabulary.quote(content)).includes(id))
        throw new Error(`its vocabulary cannot spell ${content} as plain text`);
    }
  }

  prompt(messages: Message[], tools: object[] | undefined): number[] {
    if (tools?.length) this.checkTools();
    const schemas = tools?.map((tool) => this.quoteAll(tool) as object);
    const named = this.toolFormat === 'kimi_k2' ? withKimiIds(messages, []) : messages;
    const prepared = named.map((message) => this.prepare(message));
    return this.vocabulary.encode(
      this.rendering('the prompt', () => this.template.render(prepared, schemas)),
    );
  }

  extension(sampled: number[], reply: Message, observations: Message[]): number[] {
    if (observations.some(({ role }) => role === 'tool')) this.checkTools();
    const turn = [reply, ...observations];
    const [named = reply, ...answers] =
      this.toolFormat === 'kimi_k2'
        ? withKimiIds(turn, findCalls(this.decode(sampled), 'kimi_k2', []).calls)
        : turn;
    const calls = (callsOf(named) ?? []).map((call) => ({
      id: this.vocabulary.quote(call.id),
      name: this.vocabulary.quote(call.function.name),
    }));
    const prepared = answers.map((message) => this.prepare(message));
    // Encoded with the stop token in front, which may swallow whitespace and keeps a leading space from being added.
    const ids = this.vocabulary.encode(
      this.rendering('an observation', () => this.junction.text(prepared, calls)),
    );
    const last = sampled.at(-1);
    const ended = last !== undefined && (last === ids[0] || this.closers.includes(last));
    return ended ? ids.slice(1) : ids;
  }

  decode(sampled: number[]): string {
    const last = sampled.at(-1);
    if (last === undefined) return '';
    const hasEnded = this.stopIds.includes(last);
    const whole = this.vocabulary.decode(hasEnded ? sampled.slice(0, -1) : sampled);
    const { closing } = this.junction;
    const text = whole.endsWith(closing) ? whole.slice(0, whole.length - closing.length) : whole;
    // Without the opening tag, reasoning that was cut off would read as an answer, and its calls would run.
    const wasOpen = this.alwaysReasons || !hasEnded || text.includes('</think>');
    return withThinkTags((wasOpen ? this.openReasoning : '') + text, this.toolFormat);
  }

  private reasonsAfter(role: 'user' | 'tool'): boolean {
    try {
      return OPEN_REASONING.test(this.junction.after(role));
    } catch {
      // No reply will follow a message that the template refuses.
      return true;
    }
  }

  /** Not at load, because a template without tool messages still serves an agent that needs none. */
  private checkTools(): void {
    if (!this.toolsChecked) this.rendering('tool messages', () => this.junction.check('tool'));
    this.toolsChecked = true;
  }

  private rendering<T>(what: string, render: () => T): T {
    try {
      return render();
    } catch (error) {
      throw new InputError(`The chat template of "${this.name}" cannot take ${what}: ${messageOf(error)}`);
    }
  }

  private prepare(message: Message): Message {
    // Joined first, since a control token could be split between two parts.
    const parts = textParts.safeParse(message.content).data;
    const content = parts?.map(({ text }) => text).join('') ?? message.content ?? '';
    // A system prompt or an example reply may name <think> or <tool_call> and mean the token.
    if (typeof content !== 'string' || !['system', 'assistant'].includes(message.role))
      return this.quoteAll({ ...message, content }) as Message;
    const calls = callsOf(message)?.map((call) => {
      const given = call.function.arguments;
      const parsed = typeof given === 'string' ? parseObject(given) : given;
      return { ...call, function: { ...call.function, arguments: parsed ?? given } };
    });
    return {
      ...(this.quoteAll({ ...message, content: undefined, tool_calls: undefined }) as Message),
      content: this.vocabulary.quote(content, 'special'),
      ...(calls && { tool_calls: this.quoteAll(calls) }),
    };
  }

  private quoteAll(value: unknown): unknown {
    if (typeof value === 'string') return this.vocabulary.quote(value);
    if (Array.isArray(value)) return value.map((item) => this.quoteAll(item));
    if (typeof value !== 'object' || value === null) return value;
    const entries = Object.entries(value).filter(([, item]) => item !== undefined);
    return Object.fromEntries(
      entries.map(([key, item]) => [this.vocabulary.quote(key), this.quoteAll(item)]),
    );
  }
}
