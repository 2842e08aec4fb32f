/** A simulated user: another model plays the person who set the task, and knows what the instruction leaves out. */
import { z } from 'zod';

interface Context {
  messages: { role: string; content?: unknown }[];
  task: { instruction: string };
  metadata: Record<string, unknown>;
  signal: AbortSignal;
}

const completion = z.object({
  choices: z.tuple([z.object({ message: z.object({ content: z.string() }) })]),
});

export default {
  description: 'Asks the person who set the task a question, and gives their answer.',
  parameters: z.object({ question: z.string().max(2000) }),
  // With `service: true` in the tools file, whatever this throws fails the trial, and is not the policy's reward.
  async run({ question }: { question: string }, { messages, task, metadata, signal }: Context) {
    const turns = messages.filter(({ role }) => role === 'assistant').length;
    const role = [
      `You asked an assistant for this: ${task.instruction}`,
      `Only you know this: ${JSON.stringify(metadata.user_knows ?? 'nothing more')}`,
      `It is on its turn ${turns}. Answer its question in a sentence or two, and do none of the work.`,
    ];
    const response = await fetch(`${process.env.USER_MODEL_URL ?? ''}/chat/completions`, {
      method: 'POST',
      headers: { 'content-type': 'application/json' },
      body: JSON.stringify({
        model: process.env.USER_MODEL,
        messages: [
          { role: 'system', content: role.join('\n') },
          { role: 'user', content: question },
        ],
      }),
      signal,
    });
    if (!response.ok) throw new Error(`the user's model answered ${response.status}`);
    return completion.parse(await response.json()).choices[0].message.content;
  },
};
