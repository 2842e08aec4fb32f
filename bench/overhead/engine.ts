/**
 * A scripted chat endpoint with a fixed pool of slots, for which calls wait in turn.
 * A group's members share one URL, so it knows a trial by what its last command printed.
 */
import { once } from 'node:events';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { json } from 'node:stream/consumers';
import { setTimeout as sleep } from 'node:timers/promises';
import pLimit from 'p-limit';
import { z } from 'zod';
import { SUBMIT, toolCall } from '../../test/support/policy';

export interface Load {
  slots: number;
  /** How long a call holds its slot. */
  samplingMs: number;
  /** Each trial's number of turns, at least 2. They are dealt in the order of the trials' first calls. */
  lengths: number[];
}

const chatRequest = z.object({ messages: z.array(z.object({ content: z.string().nullish() })) });

/** Gives `use` the engine's base URL. Throws unless every trial then plays exactly its script. */
export async function withEngine<T>(
  { slots, samplingMs, lengths }: Load,
  use: (baseUrl: string) => Promise<T>,
): Promise<T> {
  const inSlot = pLimit(slots);
  const calls: number[] = [];

  async function answer(body: unknown): Promise<string> {
    const printed = /trial-(\d+)/.exec(chatRequest.parse(body).messages.at(-1)?.content ?? '');
    const trial = printed ? Number(printed[1]) : calls.length;
    const turn = (calls[trial] = (calls[trial] ?? 0) + 1);
    await inSlot(() => sleep(samplingMs));
    const command = turn < (lengths[trial] ?? 0) ? `: >/tmp/solved; echo trial-${trial}` : SUBMIT;
    const message = toolCall('bash', JSON.stringify({ command }), `call_${turn}`);
    return JSON.stringify({ choices: [{ message, finish_reason: 'tool_calls' }] });
  }

  // Closing an idle connection could race with a client's next call on it.
  const server = createServer({ keepAliveTimeout: 0 }, (request, response) => {
    json(request)
      .then(answer)
      .then(
        (body) => response.writeHead(200, { 'content-type': 'application/json' }).end(body),
        (error: unknown) => response.writeHead(400).end(String(error)),
      );
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  try {
    const result = await use(`http://127.0.0.1:${(server.address() as AddressInfo).port}/v1`);
    if (calls.join() !== lengths.join()) throw new Error('A trial did not play its script');
    return result;
  } finally {
    server.closeAllConnections();
    server.close();
  }
}
