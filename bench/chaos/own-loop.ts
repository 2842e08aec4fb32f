/** The third driver: a loop outside the deployment, which has only the gateway's routes. */
import { z } from 'zod';
import { outcomeSchema } from '../../core/orders';
import { messageSchema, type Message } from '../../core/trajectory';
import type { Api } from '../support/api';
import { TURNS } from './task';

const parameters = { type: 'object', properties: { command: { type: 'string' } }, required: ['command'] };
const tools = [{ type: 'function', function: { name: 'bash', parameters } }];

const callSchema = z.object({ id: z.string(), function: z.object({ arguments: z.string() }) });
const completionSchema = z.object({ choices: z.tuple([z.object({ message: messageSchema })]) });
const argumentsSchema = z.object({ command: z.string() });
const endedSchema = z.object({ error: z.object({ code: z.literal('ended') }) });

interface Step {
  method: 'PUT' | 'POST';
  path: string;
  body?: object;
  headers?: Record<string, string>;
}

class Ended extends Error {}

/** Repeats a request, unchanged, while it gets no answer or a 503. Any other error is the deployment's fault. */
export class OwnLoop {
  constructor(
    private readonly api: Api,
    private readonly id: string,
  ) {}

  /** Also resolves if the trial ends first. Its result then shows whether it had a reason to. */
  async drive(): Promise<void> {
    const messages: Message[] = [{ role: 'user', content: 'Keep the ledger.' }];
    try {
      for (let turn = 0; turn < TURNS; turn++) {
        const reply = await this.sample(turn, messages);
        messages.push(reply, await this.run(turn, reply));
      }
      await this.send({ method: 'POST', path: 'submit' });
    } catch (error) {
      if (!(error instanceof Ended)) throw error;
    }
  }

  /** With a key, as the clients send one. Without it, a reply that a dying gateway had been handed is sampled anew. */
  private async sample(turn: number, messages: Message[]): Promise<Message> {
    const answer = await this.send({
      method: 'POST',
      path: 'model/v1/chat/completions',
      body: { messages, tools },
      headers: { 'idempotency-key': `turn-${turn}` },
    });
    return completionSchema.parse(answer).choices[0].message;
  }

  /** The whole outcome goes into the conversation, so that the checks also see its exit code. */
  private async run(turn: number, reply: Message): Promise<Message> {
    const [call] = z.tuple([callSchema]).parse(reply.tool_calls);
    const body = argumentsSchema.parse(JSON.parse(call.function.arguments));
    const outcome = outcomeSchema.parse(await this.send({ method: 'PUT', path: `commands/${turn}`, body }));
    return { role: 'tool', tool_call_id: call.id, content: JSON.stringify(outcome) };
  }

  private async send({ method, path, body, headers }: Step): Promise<unknown> {
    const { status, text } = await this.api.request(method, `${this.id}/${path}`, body, headers);
    if (status === 200) return JSON.parse(text);
    if (status === 409 && endedSchema.safeParse(JSON.parse(text)).success) throw new Ended();
    throw new Error(`${method} ${this.id}/${path} answered ${status}: ${text}`);
  }
}
