import { z } from 'zod';
import type { Policy, PolicyAnswer, PolicyRequest } from './policy';

/** The commands of each turn. */
export const recordingSchema = z.object({ version: z.literal(1), turns: z.array(z.array(z.string())) });
export type Recording = z.output<typeof recordingSchema>;

/** Plays recorded commands as tool calls, whatever they print. Reaching the end is submitting. */
export class ReplayPolicy implements Policy {
  constructor(private readonly recording: Recording) {}

  async reply(request: PolicyRequest): Promise<PolicyAnswer> {
    await request.beforeCall();
    const commands = this.recording.turns[request.turn];
    if (!commands) return { stop: 'submitted' };
    // A turn without a usable command keeps its number, because credit is by turn.
    const tool_calls = (commands.length > 0 ? commands : ['true']).map((command, index) => ({
      id: `call_${request.turn}_${index}`,
      type: 'function',
      function: { name: 'bash', arguments: JSON.stringify({ command }) },
    }));
    return {
      reply: {
        message: { role: 'assistant', content: '', tool_calls },
        finish_reason: 'tool_calls',
        usage: null,
      },
      elapsedMs: 0,
    };
  }
}
