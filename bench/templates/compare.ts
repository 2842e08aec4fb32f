// Compares our prompts and extensions with Python's transformers. See docs/templates.md.
// usage: [PYTHON=python3] [VOCABULARY=DIR] tsx bench/templates/compare.ts TEMPLATE...
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { downloadTokenizer } from '../../activities/policy/tokens/hub';
import { verdicts } from './verdicts';

async function main(templates: string[]): Promise<void> {
  if (templates.length === 0) throw new Error('usage: compare.ts TEMPLATE...');
  const dir = mkdtempSync(join(tmpdir(), 'templates-'));
  try {
    const python = process.env.PYTHON ?? 'python3';
    const vocabulary =
      process.env.VOCABULARY ?? (await downloadTokenizer('HuggingFaceTB/SmolLM2-135M-Instruct', dir));
    console.log('| Template | User messages | Tool messages |\n| --- | --- | --- |');
    for (const [name, both] of Object.entries(await verdicts(templates, { python, vocabulary, dir }))) {
      console.log(`| ${name} | ${both.map(({ summary }) => summary).join(' | ')} |`);
      for (const [first] of both.map(({ differences }) => differences)) {
        if (first === undefined) continue;
        console.error(`${name}: ${first}`);
        process.exitCode = 1;
      }
    }
  } finally {
    rmSync(dir, { recursive: true });
  }
}

void main(process.argv.slice(2));
