"""The report's CSS and line styles. Greys derive from the text colour, to suit any theme."""

from singax.report.markup import Markup

# Okabe and Ito's colour-blind-safe palette, shifted to show on both white and near black.
COLOURS = ("#2b87c8", "#e0711c", "#12a07a", "#c96ba2", "#8b72dc", "#b89a00", "#dc4c5a", "#808891")
DASHES = (None, "6 3", "2 3")

PAGE = Markup("""
:root { color-scheme: light dark; }
body { margin: 0 auto; padding: 24px clamp(14px, 4vw, 40px) 48px; max-width: 1120px;
  background: #fff; color: #1c2430; }
@media (prefers-color-scheme: dark) { body { background: #14181e; color: #e3e7ec; } }
""")

CONTENT = Markup("""
.singax { font: 15px/1.45 system-ui, Helvetica, Arial, sans-serif; overflow-wrap: anywhere;
  --rule: #8884; --wash: #8881; --faint: color-mix(in srgb, currentColor 70%, transparent);
  print-color-adjust: exact; -webkit-print-color-adjust: exact; }
.singax h1 { font-size: 28px; line-height: 1.2; margin: 0 0 6px; }
.singax h2 { font-size: 19px; margin: 34px 0 10px; padding-bottom: 5px;
  border-bottom: 1px solid var(--rule); }
.singax article + article { margin-top: 56px; padding-top: 28px; border-top: 3px solid var(--rule); }
.singax p { margin: 8px 0; }
.singax .note, .singax small, .singax dt { color: var(--faint); font-size: 13px; }
.singax figure { margin: 0; break-inside: avoid; min-width: 0; }
.singax pre { margin: 0 0 10px; padding: 10px 14px; border-radius: 8px; background: var(--wash);
  font: 13px/1.45 ui-monospace, Menlo, monospace; white-space: pre-wrap; }
.singax summary { cursor: pointer; margin: 12px 0 8px; }
.singax .state { padding: 1px 9px; border-radius: 10px; font-size: 13px; font-weight: 600;
  white-space: nowrap; background: #8883; }
.singax .finished { background: #12a07a44; }
.singax .running { background: #2b87c844; }
.singax .diverged, .singax .failed, .singax .damaged { background: #dc4c5a55; }
.singax .facts { display: flex; flex-wrap: wrap; gap: 10px; margin: 16px 0 0; }
.singax .facts div { padding: 8px 14px; border-radius: 8px; background: var(--wash); }
.singax dt, .singax dd { margin: 0; padding: 0; float: none; width: auto; }
.singax dd { font-size: 20px; font-weight: 600; }
.singax .charts { display: grid; gap: 18px 24px;
  grid-template-columns: repeat(auto-fill, minmax(min(100%, 320px), 1fr)); }
.singax .charts:has(> :nth-child(2):last-child, > :nth-child(4):last-child) {
  max-width: 940px; }
.singax .chart figcaption { font-weight: 600; }
.singax .chart figcaption small { font-weight: 400; }
.singax .chart > svg { display: block; width: 100%; height: auto; max-width: 520px; }
.singax .chart text { fill: var(--faint); font-size: 11px; }
.singax .legend { display: flex; flex-wrap: wrap; gap: 2px 16px; font-size: 13px; margin: 0 0 12px; }
.singax .key { width: 22px; height: 10px; margin-right: 6px; }
.singax .scrolls { overflow-x: auto; max-width: 100%; }
.singax table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums;
  overflow-wrap: normal; margin: 0; table-layout: auto; }
.singax th, .singax td { padding: 5px 18px 5px 0; text-align: left; white-space: nowrap;
  border-bottom: 1px solid var(--rule); }
.singax th { font-weight: 600; vertical-align: bottom; }
.singax thead .number { white-space: normal; }
.singax .number { text-align: right; }
.singax .prose { display: block; white-space: normal; width: max-content; max-width: min(34em, 40vw);
  overflow-wrap: anywhere; }
.singax .confusion { font-size: 13px; }
.singax .confusion th, .singax .confusion td { border: 0; padding: 0 8px; text-align: right;
  font-weight: 400; vertical-align: middle; }
.singax .confusion td { height: 32px; min-width: clamp(16px, 4vw, 30px); padding: 0 4px;
  text-align: center; border: 1px solid #8882; }
.singax .confusion thead th { padding: 6px 4px; text-align: center; vertical-align: bottom; }
.singax .confusion .upright { writing-mode: vertical-rl; transform: rotate(180deg); }
.singax .beside { display: flex; flex-wrap: wrap; gap: 16px 32px; align-items: flex-start; }
.singax .columns { display: flex; flex-wrap: wrap; column-gap: 40px; }
.singax .columns > * { flex: 0 1 auto; min-width: 0; }
.singax .columns > :last-child { flex: 1 1 600px; }
.singax .map { width: 420px; max-width: 100%; border: 1px solid var(--rule); }
.singax .gallery { display: grid; gap: 14px 12px; font-size: 13px; line-height: 1.3;
  grid-template-columns: repeat(auto-fill, minmax(98px, 1fr)); }
.singax .gallery img { display: block; width: 100%; margin-bottom: 4px; border-radius: 4px;
  outline: 1px solid var(--rule); }
.singax .gallery small { font-size: 11px; }
.singax td img { display: block; height: 56px; }
.singax .pixels { image-rendering: pixelated; }
.singax .graph svg { display: block; border-radius: 8px; outline: 1px solid var(--rule);
  margin: 1px; max-width: max(100% - 2px, 340px); height: auto; }
.singax .bar { display: flex; width: min(20vw, 190px); height: 11px; }
""")
