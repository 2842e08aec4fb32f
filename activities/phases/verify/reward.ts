import { z } from 'zod';
import { clip, InputError } from '../../../core/errors';
import type { Verdict } from '../../../core/outcome';
import { decodeText, parseInput, parseJson } from '../../../core/parse';

export const MAX_REWARD_BYTES = 65_536;

const NUMBER = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i;
/** From the text, because an object puts keys such as "7" before all others. */
const FIRST_KEY = /^\{\s*("(?:[^"\\]|\\.)*")/;
const NOT_A_NUMBER = 'must be a finite number';
const numeric = z
  .union([z.number(), z.boolean(), z.string().trim().regex(NUMBER, NOT_A_NUMBER)], NOT_A_NUMBER)
  .transform(Number)
  .pipe(z.number(NOT_A_NUMBER));

/** Reads `reward.json` or `reward.txt`. Throws an InputError if it holds no reward. */
export function parseReward(file: string, bytes: Buffer): Pick<Verdict, 'reward' | 'rewards'> {
  if (bytes.length > MAX_REWARD_BYTES) throw new InputError(`${file} is larger than 64 KiB`);
  const text = decodeText(bytes).trim();
  if (text === '') throw new InputError(`${file} is empty`);
  if (!file.endsWith('.json')) {
    const { data: reward } = numeric.safeParse(text);
    if (reward === undefined)
      throw new InputError(`${file} holds ${JSON.stringify(clip(text, 100))}, which is not a finite number`);
    return { reward, rewards: { reward } };
  }
  const rewards = parseInput(z.record(z.string(), numeric), parseJson(text, file), file);
  const reward = rewards.reward ?? rewards[JSON.parse(FIRST_KEY.exec(text)?.[1] ?? '""') as string];
  if (reward === undefined) throw new InputError(`${file} holds no reward`);
  return { reward, rewards };
}
